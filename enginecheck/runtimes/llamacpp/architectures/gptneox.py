"""How `gptneox` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import LAYER_EPS, SIZES, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.copy(*SIZES, LAYER_EPS, ("use_parallel_residual", "bool", "use_parallel_residual"), needed=True)
    h.put("rope.dimension_count", "u32", int(c.default_head * c.need("rotary_pct")))


CONVERTERS = for_classes(Converter("gptneox", keys), "GPTNeoX")
LOADING = Loading(square=True)
