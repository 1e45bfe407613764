"""How `glm4` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.put("rope.dimension_count", "u32", int(c.head * c.rotary_factor(0.5)))


def halving_keys(h: Header, c: ConverterConfig) -> None:
    """Given sections, it also reorders Q and K."""
    keys(h, c)
    h.halved = "mrope_section" in c.rope


TOKENS = ("<|endoftext|>", "<|user|>")
CONVERTERS = for_classes(Converter("glm4", halving_keys, named_tokens=TOKENS), "Glm4", "Glm4v")
LOADING = Loading(whole_drafts=True)
