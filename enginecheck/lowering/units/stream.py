"""The units that lie on the residual stream itself: embedding, residual blocks, norms, scales and the head."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Self

from enginecheck.lowering.units.attention import LatentAttention, SelfAttention
from enginecheck.lowering.units.base import Mismatch, Need, Unit, operands, peel_attr, unwrap, view
from enginecheck.lowering.units.compressed import CompressedAttention
from enginecheck.lowering.units.encoder_decoder import CrossAttention
from enginecheck.lowering.units.ffn import Experts, FeedForward, PerLayerInput
from enginecheck.lowering.units.kimi_delta import KimiDelta
from enginecheck.lowering.units.parts import Linear, Normalization, normed, scaled, weightless_needs
from enginecheck.lowering.units.recurrent import DeltaNet, Mamba2, ShortConv
from enginecheck.lowering.units.scans import LightningAttention, Mamba1
from enginecheck.program import TracedTensor as Node
from enginecheck.program.task import TYPES

Recurrent = DeltaNet | KimiDelta | Mamba1 | Mamba2 | LightningAttention | ShortConv
Mixer = SelfAttention | CrossAttention | LatentAttention | CompressedAttention | Recurrent
Core = Mixer | FeedForward | Experts | PerLayerInput


@dataclass(eq=False, repr=False)
class Embedding(Unit):
    """The token embedding, its scale, learned positions, and a row for each token's type."""

    table: Node
    scale: float | None = None
    positions: Node | None = None
    offset: int = 0
    skip_padding: bool = False
    types: Node | None = None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        positions, offset, skip_padding, types = None, 0, False, None
        if node.op == "add" and not any(map(is_token_types, node.inputs)):
            learned, node = operands(node, "add", is_learned_positions)
            positions, offset = learned.inputs[1], learned.inputs[0].attrs["offset"]
            positions = positions if positions.op == "sinusoids" else view(positions, table=True)
            skip_padding = "skip_padding" in learned.inputs[0].attrs
        if node.op == "add":
            typed, node = operands(node, "add", is_token_types)
            types = view(typed.inputs[1], table=True)
        node, scale = peel_attr(node, "scale", "factor")
        ids = unwrap(node, "embed")
        if ids.op != "input":
            raise Mismatch(ids)
        return cls(view(node.inputs[1], table=True), scale, positions, offset, skip_padding, types), ids

    def expand(self, ids: Node) -> Node:
        x = scaled(self.scale, ids.embed(self.table))
        if self.types:
            x = x + ids.tracer.input(TYPES, ids.shape).embed(self.types)
        return x + ids.positions(self.offset, self.skip_padding).embed(self.positions) if self.positions else x

    def needs(self) -> Iterator[Need]:
        yield Need("embedding.unit")
        if self.scale is not None:
            yield Need("embedding.scale", self.scale)
        if self.positions and self.positions.op == "sinusoids":
            yield Need("embedding.sinusoids")
        elif self.positions:
            yield Need("embedding.learned-positions", weight=self.positions)
        if self.types:
            yield Need("embedding.token-types", weight=self.types)

    def sizes(self) -> dict[str, int]:
        return {"vocabulary": self.table.size(0), "hidden_size": self.table.size(1)}

    def describe(self) -> str:
        return f"embedding of {self.table.size(0)} × {self.table.size(1)}"


def is_token_types(node: Node) -> bool:
    """Whether the node looks up rows by each token's type."""
    return node.op == "embed" and node.inputs[0].attrs.get("name") == TYPES


def is_learned_positions(node: Node) -> bool:
    """Whether the node looks up rows by position."""
    return node.op == "embed" and node.inputs[0].op == "positions"


@dataclass(eq=False, repr=False)
class Branch(Unit):
    """One mixer or FFN with the norms and scales around it, in the order of the fields."""

    before: Normalization | None
    input_scale: float | None
    core: Core
    after: Normalization | None
    scale: float | None

    def enter(self, x: Node) -> Node:
        """The core's input."""
        return scaled(self.input_scale, normed(self.before, x))

    def expand(self, x: Node) -> Node:
        return scaled(self.scale, normed(self.after, self.core.expand(self.enter(x))))

    def needs(self) -> Iterator[Need]:
        yield Need("norm.before-block" if self.before else "norm.none-before-block")
        yield from weightless_needs(self.before, self.after)
        if self.after:
            yield Need("norm.after-block", weight=self.after.gain)
        for factor in (self.input_scale, self.scale):
            if factor is not None:
                yield Need("block.scale", factor)

    def describe(self) -> str:
        return " → ".join(each.describe() for each in (self.before, self.core, self.after) if each)


@dataclass(eq=False, repr=False)
class Block(Unit):
    """x + scale * norm(the sum of the branches). Several branches are a parallel block, or shared experts."""

    branches: tuple[Branch, ...]
    norm: Normalization | None = None
    scale: float | None = None
    residual: bool = True

    def source(self, x: Node) -> Node:
        """What its branches read of the stream."""
        return x

    def update(self, x: Node) -> Node:
        """What it adds to the stream."""
        return scaled(self.scale, normed(self.norm, reduce(add, [branch.expand(x) for branch in self.branches])))

    def expand(self, x: Node) -> Node:
        return x + self.update(x) if self.residual else self.update(x)

    def needs(self) -> Iterator[Need]:
        yield Need("block.residual" if self.residual else "block.no-residual")
        if len(self.branches) > 1:
            kinds = [type(branch.core) for branch in self.branches]
            yield Need(
                "experts.shared" if kinds in ([Experts, FeedForward], [FeedForward, Experts]) else "block.parallel"
            )
        if self.norm:
            yield Need("norm.after-block", weight=self.norm.gain)
            yield from weightless_needs(self.norm)
        if self.scale is not None:
            yield Need("block.scale", self.scale)

    def describe(self) -> str:
        text = " + ".join(branch.describe() for branch in self.branches)
        return f"({text}) → {self.norm.describe()}" if self.norm else text


@dataclass(eq=False, repr=False)
class StreamNorm(Unit):
    """A norm on the stream itself. A `final` one comes after the last block."""

    norm: Normalization
    final: bool

    def expand(self, x: Node) -> Node:
        return self.norm.expand(x)

    def needs(self) -> Iterator[Need]:
        yield Need("norm.final" if self.final else "norm.on-stream", weight=self.norm.gain)
        yield from weightless_needs(self.norm)

    def describe(self) -> str:
        return self.norm.describe()


@dataclass(eq=False, repr=False)
class StreamScale(Unit):
    """A factor on the whole stream: a number, or a stored one."""

    factor: float | Node

    def expand(self, x: Node) -> Node:
        return x * self.factor

    def needs(self) -> Iterator[Need]:
        yield Need("block.stream-scale", weight=self.factor if isinstance(self.factor, Node) else None)

    def describe(self) -> str:
        return "scale on the stream"


@dataclass(eq=False, repr=False)
class Head(Unit):
    """The projection to logits, their scale and their cap."""

    projection: Linear
    scale: float | None = None
    softcap: float | None = None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        node, softcap = peel_attr(node, "softcap", "cap")
        node, scale = peel_attr(node, "scale", "factor")
        projection, x = Linear.match(node)
        return cls(projection, scale, softcap), x

    def expand(self, x: Node) -> Node:
        logits = scaled(self.scale, self.projection.expand(x))
        return logits if self.softcap is None else logits.softcap(self.softcap)

    def needs(self) -> Iterator[Need]:
        yield Need("head.unit")
        if self.projection.bias:
            yield Need("head.bias", weight=self.projection.bias)
        if self.scale is not None:
            yield Need("head.scale", self.scale)
        if self.softcap is not None:
            yield Need("head.softcap", self.softcap)

    def describe(self) -> str:
        return f"head of {self.projection.width}"
