"""The token mixers that carry a state of fixed size: Gated DeltaNet, Mamba-2 and the short convolution."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Mismatch, Need, Unit, constant, operands, peel, peel_attr, unwrap
from enginecheck.lowering.units.parts import Linear, Normalization, bias_needs, normed, scaled
from enginecheck.program import ACTIVATIONS
from enginecheck.program import TracedTensor as Node


def nearest(node: Node, op: str) -> Node:
    """The first `op` on the way down from a mixer's output. The path through it is longer than those through gates."""
    while node.op != op:
        if node.constant or not node.inputs:
            raise Mismatch(node)
        node = max(filter(None, node.inputs), key=lambda each: each.depth)
    return node


@dataclass(eq=False, repr=False)
class Convolved(Unit):
    """A projection, a causal convolution and an activation, split into heads."""

    projection: Linear
    taps: Node
    bias: Node | None
    activation: str
    count: int

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        activated = unwrap(node, "reshape")
        conv = unwrap(activated, *ACTIVATIONS)
        projection, x = Linear.match(unwrap(conv, "causal_conv"))
        return cls(projection, constant(conv.inputs[1]), constant(conv.inputs[2]), activated.op, node.size(-2)), x

    def expand(self, x: Node) -> Node:
        return (
            self.projection.expand(x)
            .causal_conv(self.taps, self.bias)
            .activate(self.activation)
            .split_heads(self.count)
        )

    @property
    def size(self) -> int:
        """The width of one head."""
        return self.projection.width // self.count


@dataclass(eq=False, repr=False)
class DeltaNet(Unit):
    """Gated DeltaNet. The log of a head's decay is `rate` * softplus(`step`)."""

    q: Convolved
    k: Convolved
    v: Convolved
    step: Linear
    rate: Node
    beta: Linear
    beta_scale: float | None
    eps: float
    norm: Normalization | None
    gate: Linear
    gate_activation: str
    out: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        activated, node = operands(node, "mul", lambda each: each.op in ACTIVATIONS)
        gate, x = Linear.match(activated.inputs[0])
        norm, node = Normalization.peel(unwrap(node, "reshape"))
        unwrap(node, "delta_rule")
        q, k, v = (Convolved.match(each)[0] for each in node.inputs[:3])
        rate, softplus = operands(node.inputs[3], "mul", lambda each: each.constant)
        step, _ = Linear.match(unwrap(softplus, "softplus"))
        strength, beta_scale = peel_attr(node.inputs[4], "scale", "factor")
        beta, _ = Linear.match(unwrap(strength, "sigmoid"))
        return cls(q, k, v, step, rate, beta, beta_scale, node.attrs["eps"], norm, gate, activated.op, out), x

    def expand(self, x: Node) -> Node:
        decay, beta = self.step.expand(x).softplus() * self.rate, scaled(self.beta_scale, self.beta.expand(x).sigmoid())
        y = self.q.expand(x).delta_rule(self.k.expand(x), self.v.expand(x), decay, beta, self.eps)
        return self.out.expand(normed(self.norm, y).merge_heads() * self.gate.expand(x).activate(self.gate_activation))

    def needs(self) -> Iterator[Need]:
        yield Need("delta-net.unit")
        inputs = (self.q, self.k, self.v)
        yield from bias_needs("delta-net.bias", *(each.projection for each in inputs), self.beta, self.gate, self.out)
        for each in inputs:
            if each.bias:
                yield Need("delta-net.bias", weight=each.bias)
        for function in {self.gate_activation, *(each.activation for each in inputs)} - {"silu"}:
            yield Need("delta-net.activation", function)
        if self.beta_scale is not None:
            yield Need("delta-net.beta-scale", self.beta_scale)

    def sizes(self) -> dict[str, int]:
        return {"head_size": max(self.k.size, self.v.size), "heads": self.v.count}

    def describe(self) -> str:
        return f"Gated DeltaNet, {self.v.count} heads of {self.k.size}×{self.v.size}, {self.k.count} key heads"


@dataclass(eq=False, repr=False)
class Mamba2(Unit):
    """Mamba-2. The gated output is normalised in `norm_groups` runs; None is one run."""

    x: Convolved
    b: Convolved
    c: Convolved
    step: Linear
    rate: Node
    skip: Node
    gate: Linear
    norm: Normalization | None
    norm_groups: int | None
    out: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        node, grouped = peel(node, "reshape")
        groups = node.size(-2) if grouped else None
        norm, node = Normalization.peel(node)
        activated, node = operands(peel(node, "reshape")[0], "mul", lambda each: each.op == "silu")
        gate, source = Linear.match(activated.inputs[0])
        node = unwrap(node, "reshape")
        unwrap(node, "scan")
        x_node, dt, b_node, c_node, rate, skip = node.inputs
        x, b, c = (Convolved.match(each)[0] for each in (x_node, b_node, c_node))
        step, _ = Linear.match(unwrap(dt, "softplus"))
        return cls(x, b, c, step, constant(rate), constant(skip), gate, norm, groups, out), source

    def expand(self, x: Node) -> Node:
        dt = self.step.expand(x).softplus()
        y = self.x.expand(x).scan(dt, self.b.expand(x), self.c.expand(x), self.rate, self.skip)
        y = y.merge_heads() * self.gate.expand(x).silu()
        y = (
            normed(self.norm, y.split_heads(self.norm_groups)).merge_heads()
            if self.norm_groups
            else normed(self.norm, y)
        )
        return self.out.expand(y)

    def needs(self) -> Iterator[Need]:
        yield Need("mamba2.unit")
        inputs = (self.x, self.b, self.c)
        yield from bias_needs("mamba2.bias", *(each.projection for each in inputs), self.gate, self.out)
        for function in {each.activation for each in inputs} - {"silu"}:
            yield Need("mamba2.activation", function)
        if self.norm_groups:
            yield Need("mamba2.grouped-norm", self.norm_groups)
        if not self.norm:
            yield Need("mamba2.no-norm")

    def sizes(self) -> dict[str, int]:
        return {"head_size": self.x.size, "heads": self.x.count}

    def describe(self) -> str:
        return f"Mamba-2, {self.x.count} heads of {self.x.size}, state {self.b.size}"


@dataclass(eq=False, repr=False)
class ShortConv(Unit):
    """A causal convolution with a gate before it and one after."""

    x: Linear
    before: Linear
    taps: Node
    bias: Node | None
    after: Linear
    out: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        conv, gate = operands(node, "mul", lambda each: each.op == "causal_conv")
        after, source = Linear.match(gate)
        before, x = (Linear.match(each)[0] for each in operands(conv.inputs[0], "mul", lambda _: True))
        return cls(x, before, constant(conv.inputs[1]), constant(conv.inputs[2]), after, out), source

    def expand(self, x: Node) -> Node:
        y = (self.before.expand(x) * self.x.expand(x)).causal_conv(self.taps, self.bias)
        return self.out.expand(self.after.expand(x) * y)

    def needs(self) -> Iterator[Need]:
        yield Need("short-conv.unit")
        yield from bias_needs("short-conv.bias", self.x, self.before, self.after, self.out)
        if self.bias:
            yield Need("short-conv.bias", weight=self.bias)

    def describe(self) -> str:
        return f"short convolution, {self.taps.size()} taps"
