"""How `exaone4` is converted and loaded."""

from enginecheck.families.architectures.exaone4 import WINDOWED_DEPTH
from enginecheck.families.blocks.layers import SLIDING
from enginecheck.runtimes.llamacpp.converted_header import (
    VOCABULARY,
    WINDOW,
    Header,
    default_keys,
    llama3_divisors,
)
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    h.copy(VOCABULARY, WINDOW)
    if c.get("sliding_window") is not None:
        kinds = c.get("layer_types") or c.layer_kinds(c.need("sliding_window_pattern"))
        h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])
    if c.get("rope.rope_type") == "llama3":
        h.generate("rope_freqs", llama3_divisors(c))


def _assertions(keys: Numbers) -> Assertions:
    name = "attention.sliding_window_pattern"
    slides = any(keys.listed(name)) if keys.listed(name) else keys.get(name) != 1
    yield name, keys.depth == WINDOWED_DEPTH and not slides, "at this depth, llama.cpp aborts if no layer has a window"


CONVERTERS = for_classes(Converter("exaone4", keys, bare=True), "Exaone4")
LOADING = Loading(square=True, whole_drafts=True, assertions=_assertions)
