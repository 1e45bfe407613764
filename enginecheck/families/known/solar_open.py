"""Solar Open: GLM-4.5 with experts in every layer and no QK norm."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, glm4_moe
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m, partial=True), bias=m.config.flag("attention_bias"), out_bias=False)


FAMILY = Family(
    decoder(mixer, deepseek_v3.sparse),
    defaults=glm4_moe.SIZES
    | {"vocab_size": 196608, "num_hidden_layers": 48, "num_attention_heads": 64, "head_dim": 128}
    | {"rope_theta": 1e6, "moe_intermediate_size": 1280},
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
)
