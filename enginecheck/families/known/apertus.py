"""Apertus: a QK norm, and an FFN without a gate whose activation, xIELU, has weights of its own."""

from collections.abc import Callable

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


def xielu_ffn(m: Builder, x: TracedTensor, parameter: Callable[..., TracedTensor]) -> TracedTensor:
    """`parameter` gives one of xIELU's, by its name and shape."""
    alpha_p, alpha_n = (parameter(name, 1) for name in ("alpha_p", "alpha_n"))
    beta, y = parameter("beta"), m.linear(x, "mlp.up_proj", m.config.size("intermediate_size"))
    y = y.xielu(alpha_p.softplus(), beta + alpha_n.softplus(), beta, parameter("eps"))
    return m.linear(y, "mlp.down_proj", m.hidden)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.config.text("hidden_act") != "xielu":
        return plain_ffn(m, x)
    return xielu_ffn(m, x, lambda name, *shape: m.weight(f"mlp.act_fn.{name}", *shape))


_ROPE = {"rope_type": "llama3", "rope_theta": 1.2e7, "factor": 8.0, "original_max_position_embeddings": 8192}
_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}

FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 131072, "intermediate_size": 14336, "hidden_act": "xielu", "max_position_embeddings": 65536}
    | {"rms_norm_eps": 1e-5, "attention_bias": False, "rope_theta": 1.2e7, "rope_parameters": _ROPE},
    names={"input_layernorm": "attention_layernorm", "post_attention_layernorm": "feedforward_layernorm"},
)
