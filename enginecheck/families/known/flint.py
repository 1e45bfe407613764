"""Flint: Qwen3-MoE with sinks, rope only where there is a window, sigmoid routing and a shared expert."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import expert_width, experts, is_sparse, routing, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    full = m.layer < 2 or m.layer % 4 == 1 or m.layer == m.depth - 1
    rotary, window = rope(m), window_if(m, layer_type(m, FULL if full else SLIDING) == SLIDING)
    bias = m.config.flag("attention_bias")
    return attention(m, x, rotary if window else None, bias=bias, qk_norm="head", window=window, sinks=True)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not is_sparse(m) or (m.layer < 2 and c.get("mlp_only_layers") is None):
        return gated_ffn(m, x)
    routed = experts(m, x, routing(m, "sigmoid", normalize=c.flag("norm_topk_prob")), expert_width(m))
    return with_shared(m, x, routed, c.count("shared_expert_intermediate_size"), "mlp.shared_expert")


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 150144, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 49}
    | {"num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 262144, "attention_bias": False}
    | {"sliding_window": 513, "layer_types": None, "decoder_sparse_step": 1, "mlp_only_layers": None}
    | {"num_experts": 256, "num_experts_per_tok": 6, "norm_topk_prob": True}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 1024},
    renamed={"self_attn.sinks": "self_attn.softmax_offset"},
)
