"""The GGUF architecture `dots1`, which has no windows."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import stored_scoring, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import deepseek_v3, dots1
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), qk_norm="head")


def ffn(m: Builder, x: TracedTensor, shared: int | None = None) -> TracedTensor:
    """`shared` is the shared experts' width, where their count does not give it."""
    c = m.config
    if m.layer < c.count("first_k_dense_replace"):
        return gated_ffn(m, x)
    routed = deepseek_v3.routed(m, x, m.has("mlp.gate.e_score_correction_bias"), stored_scoring(m))
    return with_shared(m, x, routed, shared or c.size("n_shared_experts") * c.size("moe_intermediate_size"))


GGUF = Gguf(
    keys=deepseek_v3.GGUF_KEYS,
    defaults=deepseek_v3.GGUF_DEFAULTS,
    inert=deepseek_v3.GGUF_INERT,
    counts=("moe_intermediate_size", "n_shared_experts", "expert_gating_func"),
    head="required",
    unscaled=("mlp.",),
)
FAMILY = replace(dots1.FAMILY, forward=decoder(mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("dots1", "dots1", ("expert_gating_func",), FAMILY)
