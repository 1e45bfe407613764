"""The units of a language model's vision tower. A target lists them together, as the variants of `vision-tower`."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Self

from enginecheck.lowering.units.base import Mismatch, Need, TowerUnit, Unit, constant, operands, peel, unwrap
from enginecheck.lowering.units.parts import Linear, Normalization, activation_need, normed
from enginecheck.program import ACTIVATIONS, towers
from enginecheck.program import TracedTensor as Node


@dataclass(eq=False, repr=False)
class TowerEmbedding(TowerUnit):
    """A projection of each patch, a class token, learned positions and a norm."""

    patch_size: int
    class_token: towers.ClassToken
    channels_last: bool
    signed: bool
    weight: Node  # as it is stored, which may be as a convolution's
    bias: Node | None
    positions: Node | None
    position_kind: towers.Positions | None
    class_embedding: Node | None
    norm: Normalization | None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        norm, node = Normalization.peel(node)
        table = kind = embedding = None
        if node.op == "add":
            learned, node = operands(node, "add", lambda each: each.op == "patch_positions")
            table, embedding, kind = constant(learned.inputs[1]), constant(learned.inputs[2]), learned.attrs["kind"]
        patches = unwrap(node, "linear")
        pixels, weight = unwrap(patches, "patchify"), peel(node.inputs[1], "reshape")[0]
        if pixels.op != "input" or weight.op != "weight":
            raise Mismatch(node)
        layout = (patches.attrs[name] for name in ("size", "token", "channels_last", "signed"))
        return cls(*layout, weight, constant(node.inputs[2]), table, kind, embedding, norm), pixels  # type: ignore[call-arg]

    def grid(self, pixels: Node) -> Node:
        """Where each patch lies."""
        return towers.patch_grid(pixels, self.patch_size, self.class_token)

    def expand(self, pixels: Node) -> Node:
        patches = towers.patchify(pixels, self.patch_size, self.class_token, self.channels_last, self.signed)
        matrix = self.weight if self.weight.rank == 2 else self.weight.reshape(self.weight.size(0), -1)
        x = patches.linear(matrix, self.bias)
        if self.positions and self.position_kind:
            terms = (self.positions, self.class_embedding, self.position_kind, self.class_token)
            x = x + towers.patch_positions(self.grid(pixels), *terms)
        return normed(self.norm, x)

    def needs(self) -> Iterator[Need]:
        yield Need("vision-tower.unit")
        if self.position_kind != "table":
            yield Need("vision-tower.any-size")

    def describe(self) -> str:
        token = "" if self.class_token == "none" else ", and a class token"
        return f"patches of {self.patch_size} × {self.patch_size} pixels as {self.weight.size(0)} values{token}"


@dataclass(eq=False, repr=False)
class Clipped(Unit):
    """A projection. If it has `limits`, its input is kept between the first two and its output between the others."""

    projection: Linear
    limits: tuple[Node, ...]

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        node, after = peel(node, "clip")
        projection, x = Linear.match(node)
        x, before = peel(x, "clip") if after else (x, None)
        limits = (*before.inputs[1:], *after.inputs[1:]) if before and after else ()
        return cls(projection, tuple(map(constant, limits))), x

    def expand(self, x: Node) -> Node:
        if not self.limits:
            return self.projection.expand(x)
        return towers.clip(self.projection.expand(towers.clip(x, *self.limits[:2])), *self.limits[2:])


@dataclass(eq=False, repr=False)
class PatchHeads(Unit):
    """The way from a block's input to its queries, keys or values."""

    projection: Clipped
    count: int
    head_norm: Normalization | None
    rope_theta: float | None
    rope_layout: towers.RopeLayout | None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        node, rope = peel(node, "axial_rope")
        norm, node = Normalization.peel(node)
        projection, x = Clipped.match(unwrap(node, "reshape"))
        theta, layout = (rope.attrs["theta"], rope.attrs["layout"]) if rope else (None, None)
        return cls(projection, node.size(-2), norm, theta, layout), x

    def expand(self, x: Node, grid: Node) -> Node:
        x = normed(self.head_norm, self.projection.expand(x).split_heads(self.count))
        return (
            towers.axial_rope(x, grid, self.rope_theta, self.rope_layout) if self.rope_theta and self.rope_layout else x
        )


@dataclass(eq=False, repr=False)
class TowerBlock(TowerUnit):
    """Attention without a mask, then an MLP. Each has a norm before it, may have one after it, and a residual add."""

    grid: Node
    attention_norm: Normalization | None
    q: PatchHeads
    k: PatchHeads
    v: PatchHeads
    score_scale: float
    window: int | None
    out: Clipped
    after_attention: Normalization | None
    mlp_norm: Normalization | None
    gate: Clipped | None
    up: Clipped
    activation: str
    down: Clipped
    after_mlp: Normalization | None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        after_mlp, down, hidden, node = _residual(node)
        gate = None
        if hidden.op == "mul":
            activated, other = operands(hidden, "mul", lambda each: each.op in ACTIVATIONS)
            (gate, y), (up, _) = Clipped.match(activated.inputs[0]), Clipped.match(other)
        else:
            activated, (up, y) = hidden, Clipped.match(unwrap(hidden, *ACTIVATIONS))
        mlp = (Normalization.peel(y)[0], gate, up, activated.op, down, after_mlp)
        after, out, merged, x = _residual(node)
        attention = unwrap(merged, "reshape")
        q, y = PatchHeads.match(unwrap(attention, "patch_attend"))
        (k, _), (v, _) = map(PatchHeads.match, attention.inputs[1:3])
        scale, window = attention.attrs["scale"], attention.attrs["window"]
        return cls(attention.inputs[3], Normalization.peel(y)[0], q, k, v, scale, window, out, after, *mlp), x

    def expand(self, x: Node) -> Node:
        q, k, v = (each.expand(normed(self.attention_norm, x), self.grid) for each in (self.q, self.k, self.v))
        mixed = towers.patch_attend(q, k, v, self.grid, self.score_scale, self.window)
        x = x + normed(self.after_attention, self.out.expand(mixed.merge_heads()))
        y = normed(self.mlp_norm, x)
        up = self.up.expand(y)
        y = self.gate.expand(y).activate(self.activation) * up if self.gate else up.activate(self.activation)
        return x + normed(self.after_mlp, self.down.expand(y))

    def needs(self) -> Iterator[Need]:
        yield Need("vision-tower.unit")
        yield activation_need(self.activation)
        if self.q.rope_layout or self.k.rope_layout or self.v.rope_layout:
            yield Need("vision-tower.rope")
        if self.window:
            yield Need("vision-tower.windows", self.window)
        if clipped := [each for each in Unit.parts(self) if isinstance(each, Clipped) and each.limits]:
            yield Need("vision-tower.clipped", weight=clipped[0].limits[0])

    def sizes(self) -> dict[str, int]:
        heads, width = self.q.count, self.q.projection.projection.width
        return {"heads": heads, "head_size": width // heads, "ffn_size": self.up.projection.width}

    def describe(self) -> str:
        sizes = self.sizes()
        mlp = f"{'gated' if self.gate else 'plain'} FFN of {sizes['ffn_size']}, {self.activation}"
        return f"ViT block, {sizes['heads']} heads of {sizes['head_size']}, {mlp}"


def _residual(node: Node) -> tuple[Normalization | None, Clipped, Node, Node]:
    """Of a residual add: its branch's last norm and projection, that one's input, and the stream."""
    branch, stream = operands(node, "add", lambda each: each.depth == node.depth - 1)
    norm, branch = Normalization.peel(branch)
    return norm, *Clipped.match(branch), stream


@dataclass(eq=False, repr=False)
class Merge(Unit):
    """Squares of patches as one token each."""

    grid: Node
    merge_size: int
    merging: towers.Merging
    first_token: int

    def expand(self, x: Node) -> Node:
        return towers.merge_patches(x, self.grid, self.merge_size, self.merging, self.first_token)

    def describe(self) -> str:
        size = self.merge_size
        if size == 1:
            return "all tokens but the first" if self.first_token else "all tokens"
        return f"{size} × {size} patches {'averaged' if self.merging == 'mean' else 'joined'}"


@dataclass(eq=False, repr=False)
class Pointwise(Unit):
    """An activation, a factor, or a stored vector that is added or multiplied."""

    op: str
    term: Node | float | None = None

    def expand(self, x: Node) -> Node:
        return x.activate(self.op) if self.term is None else x + self.term if self.op == "add" else x * self.term

    def describe(self) -> str:
        return {"add": "shift", "mul": "scale"}.get(self.op, self.op)


@dataclass(eq=False, repr=False)
class Tap(Unit):
    """The stream after a layer. Layer -1 is the embedding."""

    feature_layer: int
    node: Node

    def describe(self) -> str:
        return f"layer {self.feature_layer}" if self.feature_layer >= 0 else "the embedding"


Stage = Normalization | Linear | Merge | Pointwise


@dataclass(eq=False, repr=False)
class Projector(TowerUnit):
    """From the stream to the language model's rows: `stages` in turn, on a tap or on other projectors side by side."""

    sources: "tuple[Projector | Tap, ...]"
    stages: tuple[Stage, ...]

    @classmethod
    def match(cls, node: Node, layers: dict[Node, int]) -> "Projector":
        """`layers` has the nodes on the stream."""
        stages: list[Stage] = []
        while node not in layers and node.op != "concat":
            stage, node = _stage(node)
            stages.insert(0, stage)
        if node in layers:
            return cls((Tap(layers[node], node),), tuple(stages))
        return cls(tuple(cls.match(each, layers) for each in node.inputs), tuple(stages))

    def expand(self, x: Node) -> Node:
        x = reduce(towers.concat, [each.node if isinstance(each, Tap) else each.expand(x) for each in self.sources])
        for stage in self.stages:
            x = stage.expand(x)
        return x

    def needs(self) -> Iterator[Need]:
        yield Need("vision-tower.unit")
        if len(self.sources) > 1:
            yield Need("vision-tower.several-layers")
        for unit in Unit.parts(self):
            if isinstance(unit, Pointwise) and unit.term is None:
                yield activation_need(unit.op)

    def describe(self) -> str:
        sources = [each.describe() for each in self.sources]
        words = [f"projection to {each.width}" if isinstance(each, Linear) else each.describe() for each in self.stages]
        return " → ".join([" beside ".join(sources), *words])


def _stage(node: Node) -> tuple[Stage, Node]:
    norm, x = Normalization.peel(node)
    if norm:
        return norm, x
    if node.op == "merge_patches":
        return Merge(node.inputs[1], *(node.attrs[name] for name in ("size", "how", "first"))), node.inputs[0]
    if node.op in (*ACTIVATIONS, "scale"):
        return Pointwise(node.op, node.attrs.get("factor")), node.inputs[0]
    if node.op in ("add", "mul"):
        term, x = operands(node, node.op, lambda each: each.constant and each.rank == 1)
        return Pointwise(node.op, term), x
    return Linear.match(node)
