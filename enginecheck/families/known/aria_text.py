"""Aria's text model: Llama with softmax-routed experts, which are stored [in, out], beside shared ones."""

from enginecheck.families.blocks.experts import halves, routing, with_shared
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    count, width = c.size("num_experts"), c.size("intermediate_size")
    weights = m.linear(x, "mlp.router", count).route(routing(m))
    both = m.weight("mlp.experts.gate_up_proj", count, m.hidden, 2 * width).t()
    routed = x.experts(weights, (*halves(both), m.weight("mlp.experts.down_proj", count, width, m.hidden).t()))
    return with_shared(m, x, routed, width * c.count("moe_num_shared_experts"), bias=c.flag("mlp_bias"))


FAMILY = Family(
    decoder(llama.mixer, ffn),
    defaults={**llama.FAMILY.defaults, "intermediate_size": 4096}
    | {"moe_num_experts": 8, "moe_topk": 2, "moe_num_shared_experts": 2},
    keys={"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_topk"},
    renamed={"mlp.experts.gate_up_proj": "mlp.experts.fc1.weight", "mlp.experts.down_proj": "mlp.experts.fc2.weight"},
)
