"""GLM-4.5V. On text alone it is GLM-4.5 without the QK norm, since every axis of its rope has the same position."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, glm4_moe, glm4v
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m, partial=True), bias=m.config.flag("attention_bias"), out_bias=False)


_TEXT = Family(
    partial(deepseek_v3.forward, mixer=mixer, ffn=glm4_moe.ffn),
    defaults=glm4_moe.SIZES
    | {"vocab_size": 151424, "max_position_embeddings": 65536, "attention_bias": True}
    | {"partial_rotary_factor": 0.5, "first_k_dense_replace": 1},
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
)

FAMILY = replace(glm4v.FAMILY, text="glm4v_moe_text", own=_TEXT, flat=False)
