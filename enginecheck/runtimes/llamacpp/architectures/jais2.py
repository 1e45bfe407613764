"""How `jais2` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import (
    Header,
    default_keys,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.put("rope.dimension_count", "u32", c.head)


CONVERTERS = for_classes(Converter("jais2", keys, bare=True), "Jais2")
