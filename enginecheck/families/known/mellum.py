"""Mellum 2: Qwen3-MoE with lists of the layers that have a window or experts, and a rope for each kind."""

from enginecheck.families.blocks import layer_ropes
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import expert_width, experts, listed_as_sparse, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import head_size
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor

_ROPES = {FULL: {"rope_theta": 5e5}, SLIDING: {"rope_theta": 1e4}}


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    kind = layer_type(m, FULL)
    rotary, window = layer_ropes.required_rope(m, kind, head_size(m)), window_if(m, kind == SLIDING)
    return attention(m, x, rotary, bias=m.config.flag("attention_bias"), qk_norm="head", window=window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if not listed_as_sparse(m, True):
        return gated_ffn(m, x)
    return experts(m, x, routing(m, normalize=m.config.flag("norm_topk_prob")), expert_width(m))


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | layer_ropes.defaults(_ROPES)
    | {"vocab_size": 98304, "hidden_size": 2304, "intermediate_size": 7168, "num_hidden_layers": 28}
    | {"num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 131072, "attention_bias": False}
    | {"sliding_window": 1024, "layer_types": None, "mlp_layer_types": None}
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 896, "norm_topk_prob": True},
    inert=("num_mtp_layers", "num_nextn_predict_layers", "mtp_layer_types", "mtp_mlp_layer_types"),
    aliases={"num_local_experts": "num_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    left_out={r"mtp\.": "the draft (MTP) head"},
)
