"""How `exaone-moe` is converted and loaded."""

from enginecheck.families.blocks.layers import SLIDING
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp import draft_layers
from enginecheck.runtimes.llamacpp.converted_header import VOCABULARY, WINDOW, Header, default_keys, llama3_divisors
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, DraftLayer, Loading, Numbers

_DRAFTS = "num_nextn_predict_layers"


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes, but for those of the draft layers."""
    default_keys(h, c)
    if c.get("rope.rope_type") == "llama3":
        h.generate("rope_freqs", llama3_divisors(c))
    h.copy(VOCABULARY, WINDOW, needed=True)
    kinds = c.layer_kinds(c.get("sliding_window_pattern"))
    h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])
    h.put("expert_feed_forward_length", "u32", width := c.need("moe_intermediate_size"))
    h.put("expert_shared_count", "u32", shared := c.need("num_shared_experts"))
    h.put("expert_shared_feed_forward_length", "u32", width * shared)
    h.put("expert_weights_scale", "f32", c.need("routed_scaling_factor"))
    h.put("expert_weights_norm", "bool", c.need("norm_topk_prob"))
    h.put("leading_dense_block_count", "u32", c.need("first_k_dense_replace"))
    h.put("rope.scaling.type", "str", "none")
    h.origins.setdefault(f"{h.architecture}.expert_gating_func", c.path("scoring_func"))
    drafts = c.need(_DRAFTS) if _DRAFTS in c.values else 0
    stored = {name.split(".")[2] for name in h.stored if name.startswith("mtp.layers.")}
    if h.has_tensors and len(stored) != drafts:
        why = f"it always keeps the draft layers, of which {len(stored)} are stored and {drafts} declared"
        raise Unconvertible(c.path(_DRAFTS), why, f"Set `KEY` to `{len(stored)}` in config.json.")


def draft_layer(keys: Numbers, _: int, rows: int) -> DraftLayer:
    """A dense layer, which llama.cpp requires although it never uses it."""
    size = keys.size("attention.key_length") or keys.size("embedding_length") // keys.at("attention.head_count", 0)
    needed = draft_layers.attending(keys, 0) | draft_layers.dense_ffn(keys) | draft_layers.gains(keys, "ffn_norm")
    needed |= {f"attn_{name}_norm.weight": (size,) for name in "qk"}
    return DraftLayer(needed, draft_layers.own_head(keys, rows), required=True)


CONVERTERS = for_classes(
    Converter("exaone-moe", keys, (tensors.stack_experts, tensors.choice_bias)), "ExaoneMoE ExaoneMoe"
)
LOADING = Loading(window_cache=ALWAYS, draft_layer=draft_layer)
