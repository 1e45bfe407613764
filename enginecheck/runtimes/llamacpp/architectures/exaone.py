"""How `exaone` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import Header, default_keys, llama3_divisors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    if c.need("activation_function") != "silu":
        raise Unconvertible(c.last, "it accepts no other activation than silu")
    h.put("rope.dimension_count", "u32", int(c.rotary_factor(1) * c.default_head))
    if c.get("rope.rope_type") == "llama3":
        h.generate("rope_freqs", llama3_divisors(c))


CONVERTERS = for_classes(Converter("exaone", keys), "Exaone")
