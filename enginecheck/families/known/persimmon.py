"""Persimmon: GPT-NeoX with its blocks in sequence, squared ReLU, and LayerNorm on each head's queries and keys."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads, partial_rope
from enginecheck.families.blocks.stream import LAYER_NORM, decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import gpt_neox
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    normed = m.config.flag("qk_layernorm")
    return attention(
        m, x, partial_rope(m), shape=even_heads(m), bias=True, fused="by-head", qk_norm="head" if normed else None
    )


FAMILY = Family(
    decoder(mixer, gpt_neox.ffn),
    defaults={"vocab_size": 262144, "hidden_size": 4096, "intermediate_size": 16384, "num_hidden_layers": 36}
    | {"num_attention_heads": 64, "head_dim": None, "max_position_embeddings": 16384, "hidden_act": "relu2"}
    | {"layer_norm_eps": 1e-5, "tie_word_embeddings": False, "qk_layernorm": True, "partial_rotary_factor": 0.5},
    norms=LAYER_NORM,
    names=gpt_neox.names("self_attn")
    | {"norm": "final_layernorm"}
    | {f"self_attn.{n}_norm": f"self_attn.{n}_layernorm" for n in "qk"},
)
