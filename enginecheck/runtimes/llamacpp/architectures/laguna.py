"""How `laguna` is converted and loaded. The converter does not write which layers have a window."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, VOCABULARY, WINDOW, Header, default_keys
from enginecheck.runtimes.llamacpp.converted_layers import SHARED_WIDTH, leading_dense, published_names
from enginecheck.runtimes.llamacpp.converter_config import CORRECT, ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import (
    HEADS_KEY,
    IF_SET,
    KV_HEADS_KEY,
    UNUSED_WINDOW,
    Assertions,
    Loading,
    Numbers,
)


def require_gates(c: ConverterConfig) -> None:
    """The converter reads `gating_types` too, and holds them against `gating` and the tensors."""
    by_head = c.get("gating") is True or c.get("gating") == "per-head"
    kinds = c.get("gating_types") or ["per_head" if c.get("gating") is True else c.get("gating")] * c.depth
    named = by_head or str(c.get("gating")).replace("-", "_") == "per_element"
    wanted = ["per_head" if by_head else "per_element"] * c.depth
    if not named or [str(kind).replace("-", "_") for kind in kinds] != wanted:
        raise Unconvertible(c.last, "it needs gating, and any gating_types, to say per-head or per-element", CORRECT)


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    default_keys(h, c)
    require_gates(c)
    h.put(HEADS_KEY, "u32", c.get("num_attention_heads_per_layer") or [c.need("num_attention_heads")] * c.depth)
    h.copy(VOCABULARY, EXPERT_WIDTH, SHARED_WIDTH, *([WINDOW] if c.get("sliding_window") else []))
    h.put("expert_weights_scale", "f32", c.need("moe_routed_scaling_factor"))
    h.put("expert_weights_norm", "bool", True)
    h.put("expert_gating_func", "u32", 2)
    h.put("leading_dense_block_count", "u32", leading_dense(c, 1))
    h.put("rope.dimension_count", "u32", int(c.head * c.rotary_factor(1.0)))
    if c.local_rope:
        h.put("rope.dimension_count_swa", "u32", int(c.head * c.local_rope.get("partial_rotary_factor", 1.0)))


def assertions(keys: Numbers) -> Assertions:
    """The first layer never has the window."""
    alone = keys.depth == 1 and keys.size("attention.sliding_window") > 0
    yield "attention.sliding_window", alone, UNUSED_WINDOW


CONVERTERS = for_classes(Converter("laguna", keys, (published_names, tensors.stack_experts)), "Laguna")
LOADING = Loading(window_cache=IF_SET, uneven=(HEADS_KEY, KV_HEADS_KEY), assertions=assertions)
