"""Apertus: a QK norm, and an FFN without a gate whose activation, xIELU, has weights of its own."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), qk_norm="head")


def xielu(m: Builder, x: TracedTensor) -> TracedTensor:
    alpha_p, alpha_n = (m.weight(f"mlp.act_fn.{name}", 1) for name in ("alpha_p", "alpha_n"))
    beta, eps = (m.weight(f"mlp.act_fn.{name}") for name in ("beta", "eps"))
    return x.xielu(alpha_p.softplus(), beta + alpha_n.softplus(), beta, eps)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.config.text("hidden_act") != "xielu":
        return plain_ffn(m, x)
    return m.linear(xielu(m, m.linear(x, "mlp.up_proj", m.config.size("intermediate_size"))), "mlp.down_proj", m.hidden)


_ROPE = {"rope_type": "llama3", "rope_theta": 1.2e7, "factor": 8.0, "original_max_position_embeddings": 8192}
_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}

FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 131072, "intermediate_size": 14336, "hidden_act": "xielu", "max_position_embeddings": 65536}
    | {"rms_norm_eps": 1e-5, "attention_bias": False, "rope_theta": 1.2e7, "rope_parameters": _ROPE},
    names={"input_layernorm": "attention_layernorm", "post_attention_layernorm": "feedforward_layernorm"},
)
