"""How `granite_swa` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.runtimes.llamacpp.architectures import granite
from enginecheck.runtimes.llamacpp.converted_header import (
    WINDOW,
    Header,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    granite.keys(h, c)
    h.copy(WINDOW, needed=True)
    kinds = c.get("layer_types") or [SLIDING if layer % 4 else FULL for layer in range(c.depth)]
    h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])


CONVERTERS = for_classes(Converter("granite_swa", keys, vocabulary="llama"), "GraniteSWA")
LOADING = Loading(window_cache=ALWAYS)
