"""The GGUF architecture `beam`, which states the temperature of the layers without a window."""

from functools import partial

from enginecheck.families.blocks.experts import experts
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.gguf_layers import (
    CONSTANTS,
    EXPERT_KEYS,
    is_dense,
    listed,
    local_theta,
    stated_routing,
)
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import from_gguf, head_size, stored_factor
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import beam, deepseek_v3
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import Temperature, TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, window = m.config, window_if(m, listed(m))
    rotary = from_gguf(m, head_size(m), local_theta(m), stored_factor(m))
    temperature = Temperature(c.positive("temperature_scale"), c.size("temperature_length"), offset=1, power=True)
    return beam.gated_attention(m, x, rotary if window else temperature, window)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.count("first_k_dense_replace") > m.depth:
        raise c.invalid("first_k_dense_replace", f"at most the {m.depth} layers")
    if is_dense(m):
        return gated_ffn(m, x)
    return experts(m, x, stated_routing(m, eps=1e-20), c.size("moe_intermediate_size"), choice_bias=True)


GGUF = Gguf(
    keys=EXPERT_KEYS | {key: f"attention.{key}" for key in ("temperature_scale", "temperature_length")},
    defaults={"expert_gating_func": 0, "final_logit_softcapping": 0.0}
    | {"temperature_scale": 0.1, "temperature_length": 2048},
    inert=deepseek_v3.GGUF_INERT,
    names={"self_attn.gate_proj": "attn_gate", "self_attn.gate_bias": "attn_gate.bias"}
    | {"post_attention_layernorm": "post_attention_norm", "pre_feedforward_layernorm": "ffn_norm"}
    | {"post_feedforward_layernorm": "post_ffw_norm"},
    counts=("moe_intermediate_size",),
    unscaled=("mlp.", "self_attn.gate_proj"),
    partial_rope=True,
)
FAMILY = Family(partial(beam.forward, mixer=mixer, ffn=ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("beam", "beam", (*WINDOW_KEYS, "expert_gating_func"), FAMILY)
