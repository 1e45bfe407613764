"""How `cohere2` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import VOCABULARY, WINDOW, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(("logit_scale", "f32", "logit_scale"), WINDOW, VOCABULARY, needed=True)
    h.put("rope.dimension_count", "u32", int(c.default_head * c.need("rotary_pct")))
    h.put("rope.scaling.type", "str", "none")


CONVERTERS = for_classes(Converter("cohere2", keys, bare=True), "Cohere2")
LOADING = Loading(square=True, window_cache=ALWAYS)
