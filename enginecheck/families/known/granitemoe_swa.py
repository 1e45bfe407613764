"""Granite MoE with the attention of `granite_swa`. Its experts are stored only as they lie in memory."""

from functools import partial

from enginecheck.families.blocks.experts import halves, routing
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import granite, granite_swa, granitemoeshared
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c, module = m.config, "block_sparse_moe"
    count, width, shared = c.size("num_experts"), c.size("intermediate_size"), c.count("shared_intermediate_size")
    weights = m.linear(x, f"{module}.router", count).route(routing(m))
    both = m.weight(f"{module}.experts.gate_up_proj", count, 2 * width, m.hidden)
    down = m.weight(f"{module}.experts.down_proj", count, m.hidden, width)
    routed = x.experts(weights, (*halves(both), down), activation=activation(m))
    return routed + gated_ffn(m, x, module="shared_mlp", width=shared, fused=True) if shared else routed


FAMILY = Family(
    partial(granite.forward, mixer=granite_swa.mixer, ffn=ffn),
    defaults={**granitemoeshared.FAMILY.defaults, "sliding_window": 128, "layer_types": None, "layer_rope_theta": None},
    keys=granitemoeshared.FAMILY.keys,
    names=granitemoeshared.FAMILY.names,
)
