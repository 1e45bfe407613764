"""The GGUF architecture `bailingmoe2`, of Sarvam-30B and Ling 2: Q, K and V in one matrix, and a norm on each head."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.gguf_layers import CONSTANTS, EXPERT_KEYS, absent, is_dense, stated_routing
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.config import ConfigError
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.has("self_attn.q_proj.weight"):
        raise ConfigError(m.name("self_attn.q_proj.weight"), "this architecture needs Q, K and V in one matrix")
    return attention(m, x, rope(m, partial=True), fused="stacked", qk_norm="head")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if is_dense(m):
        return gated_ffn(m, x)
    c, biased = m.config, m.has("mlp.gate.e_score_correction_bias")
    width = c.size("moe_intermediate_size")
    routed = experts(m, x, stated_routing(m, None, eps=1e-20), width, choice_bias=biased)
    return with_shared(m, x, routed, (c.count("shared_intermediate_size") or width) * c.size("n_shared_experts"))


GGUF = Gguf(
    keys=EXPERT_KEYS,
    defaults=absent("first_k_dense_replace", "shared_intermediate_size", "routed_scaling_factor", "norm_topk_prob"),
    inert=deepseek_v3.GGUF_INERT,
    counts=("moe_intermediate_size", "n_shared_experts", "shared_intermediate_size", "expert_gating_func"),
    unbiased=("self_attn.qkv_proj",),
    head="required",
    unscaled=("mlp.",),
    partial_rope=True,
)
FAMILY = Family(decoder(mixer, ffn), defaults=CONSTANTS, gguf=GGUF)
ARCHITECTURE = Architecture("bailingmoe2", "sarvam_moe", ("expert_gating_func",), FAMILY)
