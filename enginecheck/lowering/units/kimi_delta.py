"""Kimi Delta Attention: the gated delta rule, with a decay for each channel of a key."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Need, Unit, operands, peel_attr, unwrap
from enginecheck.lowering.units.parts import Linear, Normalization, bias_needs, normed, scaled
from enginecheck.lowering.units.recurrent import Convolved, DeltaNet, nearest
from enginecheck.program import TracedTensor as Node


@dataclass(eq=False, repr=False)
class Factored(Unit):
    """A projection that may pass through a low rank."""

    down: Linear | None
    up: Linear

    @classmethod
    def match(cls, node: Node, x: Node) -> Self:
        up, node = Linear.match(node)
        return cls(None if node is x else Linear.match(node)[0], up)

    def expand(self, x: Node) -> Node:
        return self.up.expand(self.down.expand(x) if self.down else x)


@dataclass(eq=False, repr=False)
class KimiDelta(Unit):
    """The log of a channel's decay is `rate` * softplus(`step`); if `bounded`, `bound` * sigmoid(`rate` * `step`)."""

    q: Convolved
    k: Convolved
    v: Convolved
    step: Factored
    rate: Node
    bounded: bool
    bound: float | None
    beta: Linear
    eps: float
    norm: Normalization | None
    gate: Factored
    out: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        activated, node = operands(node, "mul", lambda each: each.op == "sigmoid")
        norm, node = Normalization.peel(unwrap(node, "reshape"))
        unwrap(node, "delta_rule")
        (q, x), (k, _), (v, _) = map(Convolved.match, node.inputs[:3])
        decay, bound = peel_attr(unwrap(node.inputs[3], "reshape"), "scale", "factor")
        bounded = decay.op == "sigmoid"
        rate, step = operands(decay.inputs[0] if bounded else decay, "mul", lambda each: each.constant)
        forget = (Factored.match(step if bounded else unwrap(step, "softplus"), x), rate, bounded, bound)
        beta, _ = Linear.match(unwrap(node.inputs[4], "sigmoid"))
        return cls(q, k, v, *forget, beta, node.attrs["eps"], norm, Factored.match(activated.inputs[0], x), out), x

    def expand(self, x: Node) -> Node:
        step = self.step.expand(x)
        decay = scaled(self.bound, (step * self.rate).sigmoid()) if self.bounded else step.softplus() * self.rate
        gates = decay.split_heads(self.v.count), self.beta.expand(x).sigmoid()
        y = self.q.expand(x).delta_rule(self.k.expand(x), self.v.expand(x), *gates, self.eps)
        return self.out.expand(normed(self.norm, y).merge_heads() * self.gate.expand(x).sigmoid())

    def needs(self) -> Iterator[Need]:
        yield Need("kimi-delta.unit")
        inputs = (self.q, self.k, self.v)
        gates = (self.step.down, self.beta, self.gate.down, self.gate.up)
        yield from bias_needs("delta-net.bias", *(each.projection for each in inputs), *gates, self.out)
        yield from (Need("delta-net.bias", weight=each.bias) for each in inputs if each.bias)
        for function in {each.activation for each in inputs} - {"silu"}:
            yield Need("kimi-delta.activation", function)
        if self.bounded:
            yield Need("kimi-delta.bounded-decay")

    def sizes(self) -> dict[str, int]:
        return {"head_size": max(self.k.size, self.v.size), "heads": self.v.count}

    def describe(self) -> str:
        return f"Kimi Delta Attention, {self.v.count} heads of {self.k.size}×{self.v.size}"


def match_delta_rule(node: Node) -> tuple[DeltaNet | KimiDelta, Node]:
    """The decay's shape says which unit it is."""
    rule = nearest(node, "delta_rule")
    return KimiDelta.match(node) if rule.inputs[3].rank == rule.rank else DeltaNet.match(node)
