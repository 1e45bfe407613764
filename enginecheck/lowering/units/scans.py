"""The mixers other than Mamba-2 whose main op is `scan`: Mamba 1 and lightning attention."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Need, Unit, constant, operands, unwrap
from enginecheck.lowering.units.parts import Linear, Normalization, bias_needs, normed
from enginecheck.lowering.units.recurrent import Convolved, Mamba2, nearest
from enginecheck.program import ACTIVATIONS
from enginecheck.program import TracedTensor as Node


@dataclass(eq=False, repr=False)
class Selection(Unit):
    """A projection of Mamba 1's convolved channels, and its norm."""

    projection: Linear
    norm: Normalization | None

    @classmethod
    def match(cls, node: Node) -> Self:
        norm, node = Normalization.peel(node)
        return cls(Linear.match(node)[0], norm)

    def expand(self, x: Node) -> Node:
        return normed(self.norm, self.projection.expand(x))


@dataclass(eq=False, repr=False)
class Mamba1(Unit):
    """Mamba 1. Each channel is a head of one value, with a rate for each value of its state."""

    x: Convolved
    step_down: Selection
    step: Linear
    b: Selection
    c: Selection
    rate: Node
    skip: Node
    gate: Linear
    out: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        activated, node = operands(node, "mul", lambda each: each.op == "silu")
        gate, source = Linear.match(activated.inputs[0])
        node = unwrap(node, "reshape")
        x, _ = Convolved.match(unwrap(node, "scan"))
        dt, b_node, c_node, rate, skip = node.inputs[1:]
        step, low_rank = Linear.match(unwrap(dt, "softplus"))
        b, c = (Selection.match(unwrap(each, "reshape")) for each in (b_node, c_node))
        return cls(x, Selection.match(low_rank), step, b, c, constant(rate), constant(skip), gate, out), source

    def expand(self, x: Node) -> Node:
        heads = self.x.expand(x)
        channels = heads.inputs[0]
        dt = self.step.expand(self.step_down.expand(channels)).softplus()
        b, c = (each.expand(channels).split_heads(1) for each in (self.b, self.c))
        return self.out.expand(heads.scan(dt, b, c, self.rate, self.skip).merge_heads() * self.gate.expand(x).silu())

    def needs(self) -> Iterator[Need]:
        yield Need("mamba.unit")
        selections = (self.step_down, self.b, self.c)
        projections = (self.x.projection, self.gate, self.out, *(each.projection for each in selections))
        yield from bias_needs("mamba.bias", *projections)
        if self.x.activation != "silu":
            yield Need("mamba.activation", self.x.activation)
        if norm := next((each.norm for each in selections if each.norm), None):
            yield Need("mamba.inner-norms", weight=norm.gain)

    def describe(self) -> str:
        return f"Mamba, {self.x.projection.width} channels, state {self.b.projection.width}"


@dataclass(eq=False, repr=False)
class LightningAttention(Unit):
    """Linear attention whose state decays by exp(`rate`) at each token. All heads are normalised together."""

    q: Linear
    k: Linear
    v: Linear
    activation: str
    rate: Node
    norm: Normalization | None
    gate: Linear
    out: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        activated, node = operands(node, "mul", lambda each: each.op == "sigmoid")
        gate, source = Linear.match(activated.inputs[0])
        norm, node = Normalization.peel(node)
        node = unwrap(node, "reshape")
        function = unwrap(unwrap(node, "scan"), "reshape").op
        q, k, v = (Linear.match(unwrap(unwrap(node.inputs[i], "reshape"), *ACTIVATIONS))[0] for i in (3, 2, 0))
        return cls(q, k, v, function, constant(node.inputs[4]), norm, gate, out), source

    @property
    def count(self) -> int:
        """The number of heads."""
        return self.rate.size(0)

    def expand(self, x: Node) -> Node:
        q, k, v = (
            each.expand(x).activate(self.activation).split_heads(self.count) for each in (self.q, self.k, self.v)
        )
        y = normed(self.norm, v.scan(None, k, q, self.rate, None).merge_heads())
        return self.out.expand(y * self.gate.expand(x).sigmoid())

    def needs(self) -> Iterator[Need]:
        yield Need("lightning-attention.unit")
        yield from bias_needs("attention.bias", self.q, self.k, self.v, self.gate, self.out)
        if self.activation != "silu":
            yield Need("lightning-attention.activation", self.activation)

    def sizes(self) -> dict[str, int]:
        return {"head_size": self.q.width // self.count, "heads": self.count}

    def describe(self) -> str:
        return f"lightning attention, {self.count} heads of {self.q.width // self.count}"


def match_scan(node: Node) -> tuple[Mamba1 | Mamba2 | LightningAttention, Node]:
    """The scan's own inputs say which unit it belongs to."""
    scan = nearest(node, "scan")
    if scan.inputs[1] is None:
        return LightningAttention.match(node)
    return Mamba1.match(node) if scan.inputs[4].rank == 2 else Mamba2.match(node)
