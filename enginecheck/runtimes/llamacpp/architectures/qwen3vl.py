"""How `qwen3vl` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.put("n_deepstack_layers", "u32", len((c.get("vision_config") or {}).get("deepstack_visual_indexes", range(3))))


CONVERTERS = for_classes(Converter("qwen3vl", keys, bare=True, vocabulary="either"), wrappers="Qwen3VL")
