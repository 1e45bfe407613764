"""How `llama4` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import llama
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import UNLESS_ZERO, Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    llama.keys(h, c)
    h.copy(
        ("feed_forward_length", "u32", "intermediate_size_mlp"),
        ("expert_feed_forward_length", "u32", "intermediate_size"),
        ("interleave_moe_layer_step", "u32", "interleave_moe_layer_step"),
    )
    chunks = c.get("attention_chunk_size") is not None and any(c.get("no_rope_layers") or [True])
    if set(c.get("layer_types") or [None if chunks else FULL]) == {FULL}:
        h.put("attention.sliding_window", "u32", 0)


def _assertions(keys: Numbers) -> Assertions:
    shallow = keys.get("attention.sliding_window") != 0 and keys.depth < 4
    yield "block_count", shallow, "llama4 needs a fourth layer, the first without rope, or llama.cpp aborts"


CONVERTERS = for_classes(Converter("llama4", keys, (tensors.flip_banks, tensors.split_banks)), "Llama4", "Llama4")
LOADING = Loading(window_cache=UNLESS_ZERO, assertions=_assertions)
