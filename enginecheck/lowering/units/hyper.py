"""Manifold-constrained hyper-connections: several residual streams, which each block reads, mixes and adds to."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Mismatch, Need, Unit, unwrap
from enginecheck.lowering.units.parts import Linear
from enginecheck.lowering.units.stream import Block
from enginecheck.program import TracedTensor as Node
from enginecheck.program.sparse import collapse, mix_streams, spread


@dataclass(frozen=True, eq=False, repr=False)
class StreamLogits(Linear):
    """A projection of all streams, whose bias and stored scale are part of the connection."""

    def needs(self) -> Iterator[Need]:
        return iter(())


@dataclass(frozen=True, eq=False, repr=False)
class Spread(Unit):
    """Copies the stream `count` times."""

    count: int

    def expand(self, x: Node) -> Node:
        return spread(x, self.count)

    def needs(self) -> Iterator[Need]:
        yield Need("hyper-connection.unit", self.count)

    def describe(self) -> str:
        return f"{self.count} streams"


@dataclass(frozen=True, eq=False, repr=False)
class Collapse(Unit):
    """A gated sum of the streams. The gates read them all, through one RMSNorm without a gain."""

    eps: float
    gates: StreamLogits
    floor: float

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        streams = unwrap(node, "collapse")
        gates, flat = StreamLogits.match(node.inputs[1])
        unwrap(flat, "rms_norm")
        return cls(flat.attrs["eps"], gates, node.attrs["eps"]), streams

    def flattened(self, streams: Node) -> Node:
        """What the gates read."""
        return streams.merge_heads().rms_norm(None, self.eps)

    def expand(self, streams: Node) -> Node:
        return collapse(streams, self.gates.expand(self.flattened(streams)), self.floor)

    def needs(self) -> Iterator[Need]:
        yield Need("hyper-connection.unit", self.gates.width)

    def describe(self) -> str:
        return f"gated sum of {self.gates.width} streams"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HyperBlock(Block):
    """A block that reads the streams' sum `before`. Its result goes through `gates` to a `mix` of the streams."""

    before: Collapse
    gates: StreamLogits
    mix: StreamLogits
    iterations: int

    @staticmethod
    def entrance(node: Node) -> Node:
        """The sum of streams that the block of a `mix_streams` op reads."""
        inner: Node = node.inputs[1]
        while inner.op != "collapse":
            if not inner.inputs:
                raise Mismatch(node)
            inner = max(filter(None, inner.inputs), key=lambda each: each.depth)
        return inner

    @classmethod
    def around(cls, block: Block, node: Node) -> tuple[Self, Node]:
        """The unit of a `mix_streams` op, given the block behind its `entrance`."""
        before, streams = Collapse.match(cls.entrance(node))
        gates, mix = (StreamLogits.match(each)[0] for each in node.inputs[2:])
        return cls(**vars(block), before=before, gates=gates, mix=mix, iterations=node.attrs["iterations"]), streams

    def expand(self, x: Node) -> Node:
        flat, y = self.before.flattened(x), self.update(self.before.expand(x))
        return mix_streams(x, y, self.gates.expand(flat), self.mix.expand(flat), self.iterations, self.before.floor)

    def describe(self) -> str:
        return f"{super().describe()}, on {self.gates.width} streams"
