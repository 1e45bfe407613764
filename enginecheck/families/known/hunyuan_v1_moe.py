"""Hunyuan MoE: Hunyuan's attention, and softmax-routed experts beside a shared one of the same width."""

from enginecheck.families.blocks.experts import experts, routing, with_shared
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import hunyuan_v1_dense
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    width, top = c.size("intermediate_size"), None
    if isinstance(tops := c.get("moe_topk"), list):
        if len(tops) < m.depth or not all(type(each) is int and each > 0 for each in tops):
            raise c.invalid("moe_topk", f"a whole number from 1, or a list of {m.depth}")
        top = tops[m.layer]
    return with_shared(m, x, experts(m, x, routing(m, top=top), width), width, "mlp.shared_mlp")


FAMILY = Family(
    decoder(hunyuan_v1_dense.mixer, ffn),
    defaults={**hunyuan_v1_dense.FAMILY.defaults, "num_experts": 1, "moe_topk": 1},
    aliases={"num_experts_per_tok": "moe_topk", "num_local_experts": "num_experts"},
    names={"mlp.gate": "mlp.gate.wg"},
    classes=("HunYuanMoEV1",),
)
