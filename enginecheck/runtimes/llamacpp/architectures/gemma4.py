"""How `gemma4` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.runtimes.llamacpp.architectures import gemma3
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, FFN_KEY, HEADS_KEY, KV_HEADS_KEY, Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    gemma3.keys(h, c)
    kinds = [*c.layer_kinds(6)[:-1], FULL]
    full = {"head_dim": c.get("global_head_dim")}
    if "per_layer_config" in c.given:
        own = (each for layer, each in (c.get("per_layer_config") or {}).items() if kinds[int(layer)] == FULL)
        full = {key: value for each in reversed(list(own)) for key, value in each.items()}
    elif c.get("attention_k_eq_v"):
        full["num_key_value_heads"] = c.get("num_global_key_value_heads")
    # transformers keeps for a layer only what differs from the model's value.
    if (size := full.get("head_dim")) in (None, c.head):
        raise Unconvertible(
            c.path("global_head_dim"), "the full-attention layers must have a head size other than head_dim"
        )
    for end, width in (("", size), ("_swa", c.head)):
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            h.put(key + end, "u32", width)
    h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])
    h.put("attention.shared_kv_layers", "u32", shared := c.need("num_kv_shared_layers"))
    h.put("embedding_length_per_layer_input", "u32", c.get("hidden_size_per_layer_input") or 0)
    h.copy(("expert_feed_forward_length", "u32", "expert_intermediate_size moe_intermediate_size"))
    if c.get("use_double_wide_mlp"):
        width = c.need("intermediate_size")
        h.put("feed_forward_length", "u32", [width] * (c.depth - shared) + [2 * width] * shared)
    if (heads := full.get("num_key_value_heads")) is not None:
        usual = c.need("num_key_value_heads")
        h.put("attention.head_count_kv", "u32", [usual if kind == SLIDING else heads for kind in kinds])
    if c.get("rope.rope_type") != "proportional":
        raise Unconvertible(c.last, "the full-attention layers must have proportional rope")
    rotated = int(size * c.need("rope.partial_rotary_factor") / 2)
    h.generate("rope_freqs", [1.0 if pair < rotated else 1e30 for pair in range(min(size // 2, 1 << 16))])


CONVERTERS = for_classes(Converter("gemma4", keys, vocabulary="byte-fallback"), "Gemma4", "Gemma4 Gemma4Unified")
LOADING = Loading(window_cache=ALWAYS, uneven=(FFN_KEY, HEADS_KEY, KV_HEADS_KEY))
