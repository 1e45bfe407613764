"""The GGUF architecture `hunyuan-moe`, whose shared expert may have a width of its own."""

from dataclasses import replace

from enginecheck.families.blocks.experts import experts, routing, with_shared
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import hunyuan_v1_dense, hunyuan_v1_moe
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    width = m.config.size("intermediate_size")
    return with_shared(m, x, experts(m, x, routing(m), width), m.config.count("shared_intermediate_size") or width)


GGUF = Gguf(
    keys={"shared_intermediate_size": "expert_shared_feed_forward_length"},
    defaults={"shared_intermediate_size": 0},
    inert=("expert_shared_count",),
    counts=("moe_intermediate_size",),
    names={"self_attn.query_layernorm": "attn_q_norm", "self_attn.key_layernorm": "attn_k_norm"},
    unscaled=("mlp.",),
)
FAMILY = replace(hunyuan_v1_moe.FAMILY, forward=decoder(hunyuan_v1_dense.mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("hunyuan-moe", "hunyuan_v1_moe", family=FAMILY)
