"""Qwen3-MoE: Qwen3's attention, with one window for all layers if it has any, and softmax-routed experts."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import expert_width, experts, is_sparse, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    window = c.optional_size("sliding_window") if c.flag("use_sliding_window") else None
    return attention(m, x, rope(m), bias=c.flag("attention_bias"), qk_norm="head", window=window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if is_sparse(m):
        return experts(m, x, routing(m, normalize=m.config.flag("norm_topk_prob")), expert_width(m))
    return gated_ffn(m, x)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
    | {"num_key_value_heads": 4, "max_position_embeddings": 32768, "attention_bias": False}
    | {"use_sliding_window": False, "sliding_window": 4096, "decoder_sparse_step": 1, "mlp_only_layers": None}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False},
    aliases={"num_local_experts": "num_experts"},
    gguf=Gguf(
        defaults={"norm_topk_prob": True, "moe_intermediate_size": 0}, inert=("expert_shared_feed_forward_length",)
    ),
)
