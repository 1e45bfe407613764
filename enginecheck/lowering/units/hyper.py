"""Several residual streams that each block reads and adds to: DeepSeek's hyper-connections, and Qwen's gated ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Mismatch, Need, Unit, peel_attr, unwrap
from enginecheck.lowering.units.parts import Linear, Normalization, normed, scaled
from enginecheck.lowering.units.stream import Block
from enginecheck.program import TracedTensor as Node
from enginecheck.program.sparse import add_to_streams, collapse, gated_mean, mix_streams, spread


def entrance(node: Node) -> Node:
    """The one stream that the block of a `mix_streams` or `add_to_streams` op reads."""
    inner: Node = node.inputs[1]
    while inner.op not in ("collapse", "gated_mean"):
        if not inner.inputs:
            raise Mismatch(node)
        inner = max(filter(None, inner.inputs), key=lambda each: each.depth)
    return inner


@dataclass(eq=False, repr=False)
class StreamLogits(Linear):
    """A projection of all streams, whose bias and stored scale are part of the connection."""

    def needs(self) -> Iterator[Need]:
        return iter(())


@dataclass(eq=False, repr=False)
class Spread(Unit):
    """Copies the stream `count` times. The units that read the copies have the need."""

    count: int

    def expand(self, x: Node) -> Node:
        return spread(x, self.count)

    def describe(self) -> str:
        return f"{self.count} streams"


@dataclass(eq=False, repr=False)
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


@dataclass(eq=False, repr=False, kw_only=True)
class HyperBlock(Block):
    """A block that reads the streams' sum `before`. Its result goes through `gates` to a `mix` of the streams."""

    before: Collapse
    gates: StreamLogits
    mix: StreamLogits
    iterations: int

    @classmethod
    def around(cls, block: Block, node: Node) -> tuple[Self, Node]:
        """The unit of a `mix_streams` op, given the block behind its `entrance`."""
        before, streams = Collapse.match(entrance(node))
        gates, mix = (StreamLogits.match(each)[0] for each in node.inputs[2:])
        return cls(**vars(block), before=before, gates=gates, mix=mix, iterations=node.attrs["iterations"]), streams

    def source(self, x: Node) -> Node:
        return self.before.expand(x)

    def expand(self, x: Node) -> Node:
        flat, y = self.before.flattened(x), self.update(self.source(x))
        return mix_streams(x, y, self.gates.expand(flat), self.mix.expand(flat), self.iterations, self.before.floor)

    def describe(self) -> str:
        return f"{super().describe()}, on {self.gates.width} streams"


@dataclass(eq=False, repr=False)
class GatedMean(Unit):
    """The mean of the normalised streams. Each value has a gate, from a narrow FFN that reads them all."""

    count: int
    norm: Normalization | None
    down: Linear
    scale: float | None
    up: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        norm, streams = Normalization.peel(unwrap(node, "gated_mean"))
        up, hidden = Linear.match(node.inputs[1])
        hidden, scale = peel_attr(unwrap(hidden, "silu"), "scale", "factor")
        return cls(streams.size(1), norm, Linear.match(hidden)[0], scale, up), streams

    def flattened(self, streams: Node) -> Node:
        """What the gates read."""
        return normed(self.norm, streams).merge_heads()

    def expand(self, streams: Node) -> Node:
        hidden = scaled(self.scale, self.down.expand(self.flattened(streams))).silu()
        return gated_mean(normed(self.norm, streams), self.up.expand(hidden))

    def needs(self) -> Iterator[Need]:
        yield Need("gated-residual.unit", self.count)

    def describe(self) -> str:
        return f"gated mean of {self.count} streams"


@dataclass(eq=False, repr=False, kw_only=True)
class GatedBlock(Block):
    """A block that reads the streams' mean `before`. Its result is added to each stream through one of the `gates`."""

    before: GatedMean
    gates: Linear

    @classmethod
    def around(cls, block: Block, node: Node) -> tuple[Self, Node]:
        """The unit of an `add_to_streams` op, given the block behind its `entrance`."""
        before, streams = GatedMean.match(entrance(node))
        gates, _ = Linear.match(peel_attr(node.inputs[2], "scale", "factor")[0])
        return cls(**vars(block), before=before, gates=gates), streams

    def source(self, x: Node) -> Node:
        return self.before.expand(x)

    def expand(self, x: Node) -> Node:
        gates = scaled(self.before.scale, self.gates.expand(self.before.flattened(x)))
        return add_to_streams(x, self.update(self.source(x)), gates)

    def describe(self) -> str:
        return f"{super().describe()}, on {self.before.count} streams"
