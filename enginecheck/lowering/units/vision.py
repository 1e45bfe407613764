"""The units of a vision transformer: its patch embedding, its block, and the pooling before its head."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

from enginecheck.lowering.units.attention import SelfAttention
from enginecheck.lowering.units.base import Mismatch, Need, Unit, constant, operands
from enginecheck.lowering.units.ffn import FeedForward
from enginecheck.lowering.units.parts import Normalization, activation_need
from enginecheck.program import TracedTensor as Node
from enginecheck.program.shapes import POOLINGS

Core = TypeVar("Core", SelfAttention, FeedForward)

# A ViT block is one fixed unit. These are all the variants that its halves may have, and the second are required.
_ALLOWED = {
    *("attention.unit", "attention.bias", "attention.fused-qkv", "attention.scale"),
    *("ffn.unit", "ffn.plain", "ffn.gated", "ffn.fused-gate-up", "ffn.bias"),
}
_REQUIRED = {"attention.bidirectional", "attention.no-rope", "norm.layer"}


@dataclass(eq=False, repr=False)
class PatchEmbedding(Unit):
    """An image as tokens: a class token, a projection of each patch, and learned positions."""

    weight: Node
    bias: Node | None
    token: Node | None
    positions: Node
    grid: tuple[int, int]
    resize: bool

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        pixels, weight, bias, token, positions = node.inputs
        if pixels.op != "input" or weight.op != "weight":
            raise Mismatch(node)
        terms = constant(bias), constant(token), constant(positions)
        return cls(weight, *terms, node.attrs["grid"], node.attrs["resize"]), pixels

    def expand(self, pixels: Node) -> Node:
        return pixels.patch_embed(self.weight, self.bias, self.token, self.positions, self.grid, self.resize)

    def needs(self) -> Iterator[Need]:
        yield Need("patch-embedding.unit")
        if self.resize:
            yield Need("patch-embedding.resized-positions", weight=self.positions)

    def sizes(self) -> dict[str, int]:
        return {"hidden_size": self.weight.size(0)}

    def describe(self) -> str:
        return f"{self.grid[0]} × {self.grid[1]} patches of {self.weight.size(2)} × {self.weight.size(3)} pixels"


@dataclass(eq=False, repr=False)
class ViTBlock(Unit):
    """LayerNorm and attention without a mask, then LayerNorm and an MLP; each with its layer scale and residual add."""

    norm1: Normalization
    attention: SelfAttention
    scale1: Node | None
    norm2: Normalization
    mlp: FeedForward
    scale2: Node | None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        *second, node = _half(node, FeedForward.match)
        *first, x = _half(node, SelfAttention.match)
        block = cls(*first, *second)  # type: ignore[arg-type]
        inner = {need.code for part in Unit.parts(block)[1:] for need in part.needs()}
        if {code for code in inner - _ALLOWED if not code.startswith("activation.")} != _REQUIRED:
            raise Mismatch(node)
        return block, x

    def expand(self, x: Node) -> Node:
        for norm, core, scale in ((self.norm1, self.attention, self.scale1), (self.norm2, self.mlp, self.scale2)):
            y = core.expand(norm.expand(x))
            x = x + (y * scale if scale else y)
        return x

    def parts(self) -> list[Unit]:
        return [self]

    def needs(self) -> Iterator[Need]:
        yield Need("vit-block.unit")
        yield from self.norm1.needs()
        yield activation_need(self.mlp.activation)
        if self.mlp.gate:
            yield Need("vit-block.gated", weight=self.mlp.gate.weight)
        if scale := self.scale1 or self.scale2:
            yield Need("vit-block.layer-scale", weight=scale)

    def sizes(self) -> dict[str, int]:
        return self.attention.sizes() | self.mlp.sizes()

    def describe(self) -> str:
        return f"ViT block, {self.attention.q.count} heads of {self.attention.q.size}, {self.mlp.describe()}"


def _half(node: Node, match: Callable[[Node], tuple[Core, Node]]) -> tuple[Normalization, Core, Node | None, Node]:
    branch, x = operands(node, "add", lambda each: each.depth == node.depth - 1)
    scale, branch = operands(branch, "mul", lambda each: each.constant) if branch.op == "mul" else (None, branch)
    core, normed = match(branch)
    norm, _ = Normalization.peel(normed)
    if not norm or (scale and scale.shape != x.shape[-1:]):
        raise Mismatch(node)
    return norm, core, scale, x


@dataclass(eq=False, repr=False)
class Pool(Unit):
    """One row for a whole image or text."""

    tokens: tuple[str, ...]

    def expand(self, x: Node) -> Node:
        return x.pool(*self.tokens)

    def needs(self) -> Iterator[Need]:
        yield Need("pool.unit")
        yield from (Need(f"pool.{part}") for part in self.tokens if part not in ("first", "rest", "all"))

    def describe(self) -> str:
        return " and ".join(POOLINGS[part] for part in self.tokens)
