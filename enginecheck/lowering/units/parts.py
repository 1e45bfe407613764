"""The small units that the larger ones are built from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Need, Unit, constant, peel, unwrap, view
from enginecheck.program import Rope
from enginecheck.program import TracedTensor as Node

NORMS = ("rms_norm", "layer_norm")


@dataclass(eq=False, repr=False)
class Linear(Unit):
    """A projection by a stored matrix. A `rounded` one first rounds its input to 8 bits, as in BitNet."""

    weight: Node
    bias: Node | None = None
    scale: Node | None = None
    rounded: bool = False

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        x, rounding = peel(unwrap(node, "linear"), "round_int8")
        weight, bias, scale = node.inputs[1:]
        return cls(view(weight), constant(bias), constant(scale), rounding is not None), x

    def expand(self, x: Node) -> Node:
        return (x.round_int8() if self.rounded else x).linear(self.weight, self.bias, self.scale)

    def needs(self) -> Iterator[Need]:
        if self.scale:
            yield Need("block.weight-scale", weight=self.scale)
        if self.rounded:
            yield Need("block.rounded-input", weight=self.weight)

    @property
    def width(self) -> int:
        """The number of outputs."""
        return self.weight.size(0)


def bias_needs(code: str, *projections: Linear | None) -> Iterator[Need]:
    """One need, if any of the projections has a bias."""
    if bias := next((each.bias for each in projections if each and each.bias), None):
        yield Need(code, weight=bias)


@dataclass(eq=False, repr=False)
class Normalization(Unit):
    """RMSNorm, or LayerNorm if `centered`."""

    eps: float
    gain: Node | None
    centered: bool = False
    bias: Node | None = None

    @classmethod
    def peel(cls, node: Node) -> tuple[Self | None, Node]:
        if is_biased_rms(node):
            plain, added = node.inputs
            return cls(plain.attrs["eps"], constant(plain.inputs[1]), False, added), plain.inputs[0]
        if node.op not in NORMS:
            return None, node
        x, gain, *bias = node.inputs
        return cls(node.attrs["eps"], constant(gain), bool(bias), *map(constant, bias)), x

    def expand(self, x: Node) -> Node:
        if self.centered:
            return x.layer_norm(self.gain, self.bias, self.eps)
        y = x.rms_norm(self.gain, self.eps)
        return y + self.bias if self.bias else y

    def needs(self) -> Iterator[Need]:
        yield Need("norm.layer" if self.centered else "norm.rms", weight=self.gain)
        if self.bias and not self.centered:
            yield Need("norm.rms-bias", weight=self.bias)

    def describe(self) -> str:
        return "LayerNorm" if self.centered else "RMSNorm"


def is_biased_rms(node: Node) -> bool:
    """Whether it adds a stored vector to an RMSNorm's output."""
    if node.op != "add" or node.inputs[0].op != "rms_norm":
        return False
    return bool(node.inputs[1].op == "weight" and node.inputs[1].shape == node.shape[-1:])


def normed(norm: Normalization | None, x: Node) -> Node:
    """`x` through a norm that may be absent."""
    return norm.expand(x) if norm else x


def scaled(factor: float | None, x: Node) -> Node:
    """`x` times a factor that may be absent."""
    return x if factor is None else x * factor


def weightless_needs(*norms: Normalization | None) -> Iterator[Need]:
    """The need of the norms on the residual stream and around its blocks that have no gain."""
    if any(norm and not norm.gain for norm in norms):
        yield Need("norm.weightless")


def activation_need(function: str) -> Need:
    """The need of an FFN's activation."""
    return Need(f"activation.{function.replace('_', '-')}")


@dataclass(eq=False, repr=False)
class Rotation(Unit):
    """Rope on [tokens, heads, size]."""

    rope: Rope
    size: int
    divisors: Node | None = None

    @classmethod
    def peel(cls, node: Node) -> tuple[Self | None, Node]:
        if node.op != "rope":
            return None, node
        return cls(node.attrs["rope"], node.size(), constant(node.inputs[1])), node.inputs[0]

    def expand(self, x: Node) -> Node:
        return x.rope(self.rope, self.divisors)

    def needs(self) -> Iterator[Need]:
        rope = self.rope
        yield Need("rope.adjacent" if rope.adjacent else "rope.halves")
        if rope.dims < self.size or rope.turning is not None:
            yield Need("rope.partial", rope.dims if rope.turning is None else 2 * rope.turning)
        elif rope.still:
            yield Need("rope.partial", rope.dims - 2 * len(rope.still))
        if rope.scaling != "none":
            yield Need(f"rope.{rope.scaling}", rope.factor)
        if self.divisors:
            yield Need("rope.stored-factors", weight=self.divisors)
        if rope.reverse:
            yield Need("rope.reversed")
        if rope.magnitude != 1 and rope.scaling not in ("yarn", "longrope"):
            yield Need("rope.magnitude", rope.magnitude)

    def describe(self) -> str:
        rope = self.rope
        traits = {
            f"theta {rope.theta:g}": True,
            f"{rope.dims} of {self.size} values": rope.dims < self.size,
            "adjacent pairs": rope.adjacent,
            f"{rope.scaling} ×{rope.factor:g}": rope.factor != 1,
            "blended from {:g} to {:g}".format(*rope.band or (0, 0)): rope.band,
            f"other factors beyond {rope.original} tokens": rope.scaling == "longrope",
            "reversed": rope.reverse,
            f"{len(rope.still)} of its pairs unrotated": rope.still,
            "stored factors": self.divisors,
            f"magnitude {rope.magnitude:g}": rope.magnitude != 1,
        }
        return ", ".join(words for words, holds in traits.items() if holds)
