"""The GGUF architecture `flint`, which lists the layers with rope apart from those with a window."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.gguf_layers import CONSTANTS, EXPERT_KEYS, absent, is_dense, listed, stated_routing
from enginecheck.families.blocks.layers import window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import deepseek_v3
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary, window = rope(m), window_if(m, listed(m))
    return attention(m, x, rotary if listed(m, "rope_pattern") else None, qk_norm="head", window=window, sinks=True)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if is_dense(m):
        return gated_ffn(m, x)
    c, biased = m.config, m.has("mlp.gate.e_score_correction_bias")
    routed = experts(m, x, stated_routing(m, None), c.size("moe_intermediate_size"), choice_bias=biased)
    return with_shared(m, x, routed, c.size("shared_intermediate_size"))


GGUF = Gguf(
    keys=EXPERT_KEYS | {"rope_pattern": "attention.rope_pattern"},
    defaults=absent("routed_scaling_factor"),
    inert=deepseek_v3.GGUF_INERT,
    counts=("sliding_window", "moe_intermediate_size", "n_shared_experts", "shared_intermediate_size"),
    head="required",
)
FAMILY = Family(decoder(mixer, ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("flint", "flint", (*WINDOW_KEYS[:2], "expert_gating_func"), FAMILY)
