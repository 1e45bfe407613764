"""Granite MoE: Granite's four multipliers around attention and softmax-routed experts."""

from functools import partial

from enginecheck.families.blocks.experts import halves, routing, stored_as
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import granite, llama
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    count, width = m.config.size("num_experts"), m.config.size("intermediate_size")

    def weight(published: str, in_memory: str, *shape: int) -> TracedTensor:
        return m.weight(stored_as(m, f"block_sparse_moe.{published}", f"block_sparse_moe.{in_memory}"), count, *shape)

    weights = x.linear(weight("router.layer.weight", "router.weight", m.hidden)).route(routing(m))
    both = weight("input_linear.weight", "experts.gate_up_proj", 2 * width, m.hidden)
    down = weight("output_linear.weight", "experts.down_proj", m.hidden, width)
    return x.experts(weights, (*halves(both), down), activation=activation(m))


FAMILY = Family(
    partial(granite.forward, ffn=ffn),
    defaults=llama.BASE
    | {"attention_bias": False, "num_local_experts": 8, "num_experts_per_tok": 2}
    | dict.fromkeys(("embedding_multiplier", "logits_scaling", "residual_multiplier", "attention_multiplier"), 1.0),
    keys={"num_experts": "num_local_experts"},
)
