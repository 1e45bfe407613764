"""The GGUF architecture `minimax-m2`, in which a key names the router's scoring."""

from dataclasses import replace

from enginecheck.families.blocks.experts import experts, routing, stored_scoring
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import minimax_m2
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return experts(m, x, routing(m, stored_scoring(m)), m.config.size("intermediate_size"), choice_bias=True)


GGUF = Gguf(
    keys={"expert_gating_func": "expert_gating_func"},
    counts=("moe_intermediate_size",),
    head="required",
    partial_rope=True,
)
FAMILY = replace(minimax_m2.FAMILY, forward=decoder(minimax_m2.mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("minimax-m2", "minimax_m2", ("expert_gating_func",), FAMILY)
