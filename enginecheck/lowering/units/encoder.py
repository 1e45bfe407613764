"""The units that lie on the stream of a text encoder, before its blocks and after them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Mismatch, Need, Unit, constant, operands, peel, unwrap
from enginecheck.lowering.units.parts import NORMS, Linear, activation_need
from enginecheck.program import ACTIVATIONS
from enginecheck.program import TracedTensor as Node


@dataclass(eq=False, repr=False)
class Dense(Unit):
    """A projection of the stream itself, and an activation: a pooler, a head's first layer, or a wider embedding."""

    projection: Linear
    activation: str | None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        node, activated = peel(node, *ACTIVATIONS)
        projection, x = Linear.match(node)
        return cls(projection, activated.op if activated else None), x

    def expand(self, x: Node) -> Node:
        y = self.projection.expand(x)
        return y.activate(self.activation) if self.activation else y

    def needs(self) -> Iterator[Need]:
        yield Need("dense.unit", weight=self.projection.weight)
        if self.activation:
            yield activation_need(self.activation)

    def describe(self) -> str:
        return f"dense layer of {self.projection.width}" + (f", {self.activation}" if self.activation else "")


@dataclass(eq=False, repr=False)
class UnitLength(Unit):
    """An embedding scaled to a length of 1."""

    def expand(self, x: Node) -> Node:
        return x.unit_length()

    def needs(self) -> Iterator[Need]:
        yield Need("pool.normalize")

    def describe(self) -> str:
        return "scaling to unit length"


@dataclass(eq=False, repr=False)
class NeighbourConv(Unit):
    """Adds a convolution over the neighbouring tokens of an earlier point of the stream, `source`."""

    source: Node
    taps: int
    weight: Node
    bias: Node | None
    activation: str

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        activated, x = operands(node, "add", is_convolved)
        around, weight, bias, _ = activated.inputs[0].inputs
        if weight.op != "reshape" or weight.inputs[0].op != "weight":
            raise Mismatch(node)
        return cls(unwrap(around, "neighbours"), around.attrs["count"], weight, constant(bias), activated.op), x

    def expand(self, x: Node) -> Node:
        return x + self.source.neighbours(self.taps).linear(self.weight, self.bias).activate(self.activation)

    def needs(self) -> Iterator[Need]:
        yield Need("dense.convolution", weight=self.weight)
        yield activation_need(self.activation)

    def describe(self) -> str:
        return f"convolution over {self.taps} tokens, {self.activation}"


def is_convolved(node: Node) -> bool:
    """Whether the node is an activated convolution."""
    return node.op in ACTIVATIONS and node.inputs[0].op == "linear" and node.inputs[0].inputs[0].op == "neighbours"


def match_encoder_unit(node: Node) -> tuple[Dense | UnitLength | NeighbourConv, Node] | None:
    """The unit that ends at `node`, if it is one of these."""
    if node.op == "unit_length":
        return UnitLength(), node.inputs[0]
    if node.op == "add" and any(map(is_convolved, node.inputs)):
        return NeighbourConv.match(node)
    if node.op in (*ACTIVATIONS, "linear"):
        dense, source = Dense.match(node)
        if source.op in (*NORMS, *ACTIVATIONS, "add", "embed", "pool", "linear", "unit_length"):
            return dense, source
    return None
