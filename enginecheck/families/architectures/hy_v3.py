"""The GGUF architecture `hy_v3`, in which a layer has experts if it stores a router."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import expert_width, experts, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.gguf_layers import CONSTANTS, EXPERT_KEYS, absent, stated_routing
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), qk_norm="head")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if not m.has("mlp.gate.weight"):
        return gated_ffn(m, x)
    width, biased = expert_width(m), m.has("mlp.gate.e_score_correction_bias")
    routed = experts(m, x, stated_routing(m, eps=1e-20), width, choice_bias=biased)
    return with_shared(m, x, routed, m.config.count("shared_intermediate_size") or width)


GGUF = Gguf(
    keys=EXPERT_KEYS,
    defaults=absent(*EXPERT_KEYS),
    inert=deepseek_v3.GGUF_INERT,
    names={"mlp.gate.e_score_correction_bias": "exp_probs_b"},
    counts=("moe_intermediate_size", "shared_intermediate_size"),
    fused_banks=True,
    draft_blocks=True,
)
FAMILY = Family(decoder(mixer, ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("hy_v3", "hy_v3", ("expert_gating_func",), FAMILY)
