"""The units of encoder-decoders: attention to the encoder's output, and the start of an encoder of sound."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.attention import Borrowed, SelfAttention
from enginecheck.lowering.units.base import Mismatch, Need, Unit, constant, operands, unwrap
from enginecheck.lowering.units.parts import Linear, activation_need, bias_needs
from enginecheck.program import ACTIVATIONS, Mask
from enginecheck.program import TracedTensor as Node
from enginecheck.program.task import SOURCE


@dataclass(eq=False, repr=False)
class CrossAttention(Unit):
    """The queries are the stream's, and see all the keys and values that are made of the input SOURCE."""

    q: Linear
    k: Linear
    v: Linear
    heads: int
    scale: float
    out: Linear

    def expand(self, x: Node) -> Node:
        source = x.tracer.input(SOURCE, (SOURCE, self.k.weight.size()))
        q, k, v = (
            projection.expand(each).split_heads(self.heads)
            for projection, each in ((self.q, x), (self.k, source), (self.v, source))
        )
        return self.out.expand(q.attend(k, v, self.scale, Mask(causal=False)).merge_heads())

    def needs(self) -> Iterator[Need]:
        yield Need("cross-attention.unit", weight=self.k.weight)
        yield from bias_needs("cross-attention.bias", self.q, self.k, self.v, self.out)
        if abs(self.scale * (self.q.width / self.heads) ** 0.5 - 1) > 1e-6:
            yield Need("attention.scale", self.scale)

    def sizes(self) -> dict[str, int]:
        return {"head_size": self.q.width // self.heads, "heads": self.heads, "kv_heads": self.heads}

    def describe(self) -> str:
        return f"cross-attention, {self.heads} heads of {self.q.width // self.heads}"


def match_attention(node: Node) -> tuple[SelfAttention | CrossAttention, Node]:
    """Either kind, by where the keys come from."""
    unit, x = SelfAttention.match(node)
    if not (isinstance(unit.k, Borrowed) and isinstance(unit.v, Borrowed) and unit.k.node.shape[0] == SOURCE):
        return unit, x
    k, v = (Linear.match(unwrap(each.node, "reshape"))[0] for each in (unit.k, unit.v))
    return CrossAttention(unit.q.projection, k, v, unit.q.count, unit.scale, unit.out), x


@dataclass(eq=False, repr=False)
class FrameConv(Unit):
    """An activated convolution over the frames of a sound, at every `stride`-th, plus a row for each position."""

    taps: int
    stride: int
    weight: Node
    bias: Node | None
    activation: str
    positions: Node | None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        positions, node = operands(node, "add", lambda each: each.op == "weight") if node.op == "add" else (None, node)
        projected = unwrap(node, *ACTIVATIONS)
        around = unwrap(projected, "linear")
        x, (weight, bias) = unwrap(around, "neighbours"), projected.inputs[1:3]
        if weight.op != "reshape" or weight.inputs[0].op != "weight":
            raise Mismatch(node)
        return cls(around.attrs["count"], around.attrs.get("stride", 1), weight, constant(bias), node.op, positions), x

    def expand(self, x: Node) -> Node:
        y = x.neighbours(self.taps, self.stride).linear(self.weight, self.bias).activate(self.activation)
        return y + self.positions if self.positions else y

    def needs(self) -> Iterator[Need]:
        yield Need("frame-conv.unit", weight=self.weight)
        yield activation_need(self.activation)

    def describe(self) -> str:
        every = f", stride {self.stride}" * (self.stride > 1)
        added = f", plus {self.positions.size(0)} positions" if self.positions else ""
        return f"convolution over {self.taps} frames{every}, {self.activation}{added}"
