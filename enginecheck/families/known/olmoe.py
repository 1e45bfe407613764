"""OLMoE: a QK norm across all heads, and softmax-routed experts."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def normed_attention(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), qk_norm="whole")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.config.get("clip_qkv") is not None:
        m.refuse("attention.unknown", "queries and keys that are clipped after their norm", "clip_qkv")
    return normed_attention(m, x)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return experts(m, x, routing(m, normalize=m.config.flag("norm_topk_prob")), m.config.size("intermediate_size"))


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16}
    | {"num_attention_heads": 16, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "attention_bias": False}
    | {"clip_qkv": None, "num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": False},
    aliases={"num_local_experts": "num_experts"},
)
