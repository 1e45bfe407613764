"""Granite MoE with a shared FFN beside the experts."""

from functools import partial

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import granite, granitemoe
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    routed, width = granitemoe.ffn(m, x), m.config.count("shared_intermediate_size")
    return routed + gated_ffn(m, x, module="shared_mlp", width=width, fused=True) if width else routed


FAMILY = Family(
    partial(granite.forward, ffn=ffn),
    defaults={**granitemoe.FAMILY.defaults, "shared_intermediate_size": 0},
    keys=granitemoe.FAMILY.keys,
    names={"shared_mlp.gate_up_proj": "shared_mlp.input_linear", "shared_mlp.down_proj": "shared_mlp.output_linear"},
)
