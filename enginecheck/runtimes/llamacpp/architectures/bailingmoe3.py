"""How `bailingmoe3` is converted and loaded."""

from enginecheck.runtimes.llamacpp.converted_header import Header, Shapes
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.draft_layers import gains
from enginecheck.runtimes.llamacpp.loading import HEADS_KEY, KV_HEADS_KEY, Assertions, DraftLayer, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The converter stops on every config of this family that transformers loads."""
    why = "it needs norm_topk_prob, which transformers 5 renames as it loads this config"
    raise Unconvertible(c.path("norm_topk_prob"), why)


def draft_layer(keys: Numbers, layer: int, rows: int) -> DraftLayer:
    """Latent attention and experts, with a norm after them."""
    width, heads, rotated = keys.size("embedding_length"), keys.at(HEADS_KEY, 0), keys.size("rope.dimension_count")
    names = ("q_lora_rank", "kv_lora_rank", "key_length_mla", "value_length_mla")
    q_rank, rank, key, value = (keys.size(f"attention.{name}") for name in names)
    count, inner = keys.size("expert_count"), keys.at("expert_feed_forward_length", 0)
    shared = keys.size("expert_shared_feed_forward_length") or inner * max(keys.size("expert_shared_count"), 1)
    shapes: Shapes = {"attn_q": (heads * key, width)}
    if q_rank:
        shapes = {"attn_q_a": (q_rank, width), "attn_q_a_norm": (q_rank,), "attn_q_b": (heads * key, q_rank)}
    shapes |= {"attn_kv_a_mqa": (rank + rotated, width), "attn_kv_a_norm": (rank,), "attn_gate": (heads, width)}
    shapes |= {"attn_k_b": (heads, rank, key - rotated), "attn_v_b": (heads, value, rank)}
    shapes |= {"attn_output": (width, heads * value), "nextn.eh_proj": (width, 2 * width)}
    shapes |= {"ffn_gate_inp": (count, width), "ffn_down_exps": (count, width, inner)}
    shapes |= {"ffn_down_shexp": (width, shared)}
    for name in ("gate", "up"):
        shapes |= {f"ffn_{name}_exps": (count, inner, width), f"ffn_{name}_shexp": (shared, width)}
    needed = {f"{name}.weight": shape for name, shape in shapes.items()} | {"exp_probs_b.bias": (count,)}
    needed |= gains(keys, "attn_norm", "ffn_norm", "nextn.enorm", "nextn.hnorm", "layer_output_norm")
    return DraftLayer(needed, {})


def assertions(keys: Numbers) -> Assertions:
    """Its graph needs both kinds of layer."""
    attends = keys.by_layer(KV_HEADS_KEY)[: keys.depth]
    yield KV_HEADS_KEY, all(attends) or not any(attends), f"{keys.architecture} must have both kinds of layer"


CONVERTERS = for_classes(Converter("bailingmoe3", keys), "BailingMoeV3")
LOADING = Loading(uneven=(KV_HEADS_KEY,), draft_layer=draft_layer, assertions=assertions)
