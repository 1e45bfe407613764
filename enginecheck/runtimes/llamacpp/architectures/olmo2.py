"""How `olmo2` is converted and loaded."""

from enginecheck.families.blocks.layers import SLIDING
from enginecheck.runtimes.llamacpp.converted_header import (
    WINDOW,
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import IF_SET, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    if "sliding_window" in c.values:
        h.copy(WINDOW, needed=True)
        h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in c.layer_kinds(4)])


CONVERTERS = for_classes(Converter("olmo2", keys, bare=True), "Olmo2 Olmo3")
LOADING = Loading(square=True, window_cache=IF_SET)
