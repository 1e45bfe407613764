"""Softmax attention: grouped-query, and latent."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Need, Unit, constant, leaf, operands, peel_attr, unwrap, view
from enginecheck.lowering.units.parts import Linear, Normalization, Rotation, bias_needs, normed, scaled
from enginecheck.program import Buckets, Mask, Relative, Rope, Temperature
from enginecheck.program import TracedTensor as Node
from enginecheck.program.gating import gated_heads
from enginecheck.program.sparse import offset_rope, run_mean, select, sparse_attend

_GATES = ("sigmoid", "softplus")


@dataclass(eq=False, repr=False)
class Heads(Unit):
    """The way from a block's input to its queries, keys or values, in the order of the fields."""

    projection: Linear
    clip: float | None
    factor: float | None
    whole_norm: Normalization | None
    count: int
    head_norm: Normalization | None
    rotation: Rotation | None
    late_norm: Normalization | None
    temperature: Temperature | None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        node, temperature = peel_attr(node, "temperature", "temperature")
        late_norm, node = Normalization.peel(node) if node.inputs and node.inputs[0].op == "rope" else (None, node)
        rotation, node = Rotation.peel(node)
        head_norm, node = Normalization.peel(node)
        count = node.size(-2)
        whole_norm, node = Normalization.peel(unwrap(node, "reshape"))
        node, factor = peel_attr(node, "scale", "factor")
        node, clip = peel_attr(node, "clamp", "high")
        projection, x = Linear.match(node)
        return cls(projection, clip, factor, whole_norm, count, head_norm, rotation, late_norm, temperature), x

    def expand(self, x: Node) -> Node:
        x = self.projection.expand(x)
        if self.clip is not None:
            x = x.clamp(-self.clip, self.clip)
        x = normed(self.head_norm, normed(self.whole_norm, scaled(self.factor, x)).split_heads(self.count))
        x = normed(self.late_norm, self.rotation.expand(x) if self.rotation else x)
        return x.temperature(self.temperature) if self.temperature else x

    def needs(self) -> Iterator[Need]:
        if self.clip is not None:
            yield Need("attention.clip", self.clip)
        if self.factor is not None:
            yield Need("attention.projection-scale", self.factor)
        if self.temperature:
            yield Need("attention.power-temperature" if self.temperature.power else "attention.temperature")

    def qk_norm_needs(self) -> Iterator[Need]:
        """What this path's norms need, when it leads to queries or keys."""
        places = {"qk-norm": self.head_norm, "qk-norm-whole": self.whole_norm, "qk-norm-after-rope": self.late_norm}
        for place, norm in places.items():
            if norm:
                yield Need(f"attention.{place}", weight=norm.gain)
                if not norm.gain:
                    yield Need("attention.qk-norm-weightless")
                elif norm.gain.rank > 1:
                    yield Need("attention.qk-norm-each-head", weight=norm.gain)

    @property
    def size(self) -> int:
        """The width of one head."""
        return self.projection.width // self.count


@dataclass(eq=False, repr=False)
class Borrowed(Unit):
    """The keys or values that an earlier attention unit made and cached."""

    node: Node

    def expand(self, x: Node) -> Node:
        return self.node

    def needs(self) -> Iterator[Need]:
        yield Need("attention.shared-kv")

    @property
    def count(self) -> int:
        """The number of heads."""
        return self.node.size(-2)


@dataclass(eq=False, repr=False)
class RelativePositions(Unit):
    """Terms on the scores by the distance between query and key, as in `Relative`."""

    buckets: Buckets
    bias: Node | None
    keys: Node | None
    queries: Node | None

    def terms(self) -> Relative:
        """As `attend` takes them."""
        return Relative(self.buckets, self.bias, self.keys, self.queries)

    def needs(self) -> Iterator[Need]:
        if self.bias:
            yield Need("attention.relative-bias", weight=self.bias)
        if self.keys or self.queries:
            yield Need("attention.disentangled", weight=self.keys or self.queries)

    def describe(self) -> str:
        return f"{self.buckets.count} buckets" + (f" up to {self.buckets.distance}" if self.buckets.distance else "")


@dataclass(eq=False, repr=False)
class RunIndexer(Unit):
    """Picks the `top` runs of `ratio` tokens for each query. A run's key is the mean of its tokens', at the first."""

    q: Heads
    k: Linear
    norm: Normalization | None
    rope: Rope
    ratio: int
    top: int

    @classmethod
    def match(cls, node: Node) -> Self:
        q, _ = Heads.match(unwrap(node, "select"))
        norm, means = Normalization.peel(unwrap(unwrap(node.inputs[1], "offset_rope"), "reshape"))
        k, _ = Linear.match(unwrap(means, "run_mean"))
        return cls(q, k, norm, node.inputs[1].attrs["rope"], node.attrs["ratio"], node.attrs["top"])

    def expand(self, x: Node) -> Node:
        keys = normed(self.norm, run_mean(self.k.expand(x), self.ratio)).split_heads(1)
        return select(self.q.expand(x), offset_rope(keys, self.rope, 1 - self.ratio), None, self.top, self.ratio)

    def needs(self) -> Iterator[Need]:
        yield Need("attention.run-indexer", (self.top + 1) * self.ratio - 1)
        yield from bias_needs("attention.bias", self.q.projection, self.k)

    def describe(self) -> str:
        return f"indexer of {self.top} runs of {self.ratio}"


def _mask_needs(mask: Mask) -> Iterator[Need]:
    if not mask.causal:
        yield Need("attention.bidirectional")
    if mask.window is not None:
        yield Need("attention.sliding-window", mask.window)
    if mask.chunk is not None:
        yield Need("attention.chunked", mask.chunk)


@dataclass(eq=False, repr=False)
class SelfAttention(Unit):
    """Grouped-query attention. Before `out`, the heads are multiplied by the activated `gate`, then take `inner_norm`.

    The gate has one value for each of theirs, or one for each head.
    """

    q: Heads
    k: Heads | Borrowed
    v: Heads | Borrowed
    scale: float
    mask: Mask
    softcap: float | None
    sinks: Node | None
    slopes: tuple[float, ...]
    gate: Linear | None
    out: Linear
    relative: RelativePositions | None = None
    inner_norm: Normalization | None = None
    head_gate: bool = False
    gate_activation: str = "sigmoid"
    indexer: RunIndexer | None = None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        inner_norm, node = Normalization.peel(node)
        activated = None
        if node.op == "mul":
            activated, node = operands(node, "mul", lambda each: each.op in _GATES)
        node = unwrap(node, "reshape")
        if head_gate := node.op == "mul" and not activated:
            factors, node = operands(node, "mul", lambda each: each.op == "reshape")
            activated = factors.inputs[0]
        gate = Linear.match(unwrap(activated, *_GATES))[0] if activated else None
        q, x = Heads.match(unwrap(node, "attend", "sparse_attend"))
        indexer = RunIndexer.match(node.inputs[3]) if node.op == "sparse_attend" else None
        k_node, v_node = node.inputs[1:3]
        sinks, *terms = (None,) if indexer else node.inputs[3:]
        relative = RelativePositions(node.attrs["buckets"], *map(constant, terms)) if terms else None
        k: Heads | Borrowed
        v: Heads | Borrowed
        if k_node.depth <= x.depth:
            k, v = Borrowed(k_node), Borrowed(v_node)
        else:
            k, v = Heads.match(k_node)[0], Heads.match(v_node)[0]
        attrs = {"mask": Mask(), "softcap": None, "slopes": (), **node.attrs}
        scale, mask, softcap, slopes = (attrs[name] for name in ("scale", "mask", "softcap", "slopes"))
        rest = (inner_norm, head_gate, activated.op if activated else "sigmoid", indexer)
        return cls(q, k, v, scale, mask, softcap, constant(sinks), slopes, gate, out, relative, *rest), x

    def expand(self, x: Node) -> Node:
        q, k, v = self.q.expand(x), self.k.expand(x), self.v.expand(x)
        relative = self.relative.terms() if self.relative else None
        if self.indexer:
            y = sparse_attend(q, k, v, self.indexer.expand(x), self.scale, self.indexer.ratio)
        else:
            y = q.attend(k, v, self.scale, self.mask, self.softcap, self.sinks, self.slopes, relative)
        y = (
            gated_heads(y, self.gate.expand(x).activate(self.gate_activation), self.head_gate)
            if self.gate
            else y.merge_heads()
        )
        return self.out.expand(normed(self.inner_norm, y))

    def needs(self) -> Iterator[Need]:
        yield Need("attention.unit")
        yield from _mask_needs(self.mask)
        yield from self.q.qk_norm_needs()
        own = [each.projection for each in (self.q, self.k, self.v) if isinstance(each, Heads)]
        yield from bias_needs("attention.bias", *own, self.gate, self.out)
        if isinstance(self.k, Heads) and isinstance(self.v, Heads):
            yield from self._key_value_needs(self.k, self.v)
        if self.k.count < self.q.count:
            yield Need("attention.grouped", self.k.count)
        if abs(self.scale * self.q.size**0.5 - 1) > 1e-6:
            yield Need("attention.scale", self.scale)
        if not self.q.rotation:
            yield Need("attention.no-rope")
        if self.softcap is not None:
            yield Need("attention.softcap", self.softcap)
        if self.sinks:
            yield Need("attention.sinks", weight=self.sinks)
        if self.slopes:
            yield Need("attention.alibi")
        if self.gate:
            yield Need("attention.head-gate" if self.head_gate else "attention.output-gate", weight=self.gate.weight)
        if self.gate_activation == "softplus":
            yield Need("attention.softplus-gate")
        if self.inner_norm:
            yield Need("attention.inner-norm", weight=self.inner_norm.gain)

    def _key_value_needs(self, k: Heads, v: Heads) -> Iterator[Need]:
        yield from k.qk_norm_needs()
        if k.projection == v.projection:
            yield Need("attention.keys-as-values")
        weights = {each.projection.weight for each in (self.q, k, v)}
        if len(set(map(leaf, weights))) < len(weights):
            yield Need("attention.fused-qkv", weight=k.projection.weight)
        if v.whole_norm or v.head_norm or v.late_norm:
            yield Need("attention.value-norm")
        if v.rotation or self.q.rotation != k.rotation:
            yield Need("attention.uneven-rope")
        if v.size != k.size:
            yield Need("attention.value-size", v.size)

    def sizes(self) -> dict[str, int]:
        return {"head_size": self.q.size, "heads": self.q.count, "kv_heads": self.k.count}

    def describe(self) -> str:
        text = f"attention, {self.q.count} heads of {self.q.size}, {self.k.count} KV"
        return f"{text}, {self.indexer.describe()}" if self.indexer else text


@dataclass(eq=False, repr=False)
class Indexer(Unit):
    """Picks the `top` keys for each query, by small queries and keys of its own."""

    q: Heads
    k: Heads
    weights: Linear
    top: int

    @classmethod
    def match(cls, node: Node) -> Self:
        q, _ = Heads.match(unwrap(node, "select"))
        return cls(q, Heads.match(node.inputs[1])[0], Linear.match(node.inputs[2])[0], node.attrs["top"])

    def expand(self, x: Node, q_source: Node) -> Node:
        return select(self.q.expand(q_source), self.k.expand(x), self.weights.expand(x), self.top)

    def needs(self) -> Iterator[Need]:
        yield Need("attention.sparse-indexer", self.top)

    def describe(self) -> str:
        return f"indexer of {self.top} keys"


@dataclass(eq=False, repr=False)
class SharedPicks(Borrowed):
    """The keys that an earlier layer's indexer picked."""

    def needs(self) -> Iterator[Need]:
        yield Need("attention.shared-indexer", self.node.size())

    def describe(self) -> str:
        return "an earlier layer's picks"


@dataclass(eq=False, repr=False)
class LatentAttention(Unit):
    """Attention whose keys and values come from one low-rank vector a token, beside a shared rotated key."""

    q_down: Linear | None
    q_norm: Normalization | None
    q: Heads
    q_rope: Heads
    latent: Linear
    latent_norm: Normalization | None
    latent_scale: float | None
    k_rope: Heads
    keys: Node
    values: Node
    scale: float
    mask: Mask
    out: Linear
    gate: Linear | None = None  # a sigmoid for each head
    indexer: Indexer | SharedPicks | None = None

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, node = Linear.match(node)
        node, gate = unwrap(node, "reshape"), None
        if node.op == "mul":
            factors, node = operands(node, "mul", lambda each: each.op == "reshape")
            gate, _ = Linear.match(unwrap(factors.inputs[0], "sigmoid"))
        q, q_source = Heads.match(unwrap(node, "latent_attend"))
        q_rope, latent_node, k_rope_node, keys, values, *picks = node.inputs[1:]
        latent_node, latent_scale = peel_attr(latent_node, "scale", "factor")
        latent_norm, latent_node = Normalization.peel(latent_node)
        latent, x = Linear.match(latent_node)
        q_norm, q_down = None, None
        if q_source is not x:
            q_norm, q_source = Normalization.peel(q_source)
            q_down, _ = Linear.match(q_source)
        query = (q_down, q_norm, q, Heads.match(q_rope)[0])
        cached = (latent, latent_norm, latent_scale, Heads.match(k_rope_node)[0])
        indexer = (SharedPicks(each) if each.depth <= x.depth else Indexer.match(each) for each in picks)
        scale, mask = node.attrs["scale"], node.attrs["mask"]
        return cls(*query, *cached, view(keys), view(values), scale, mask, out, gate, *indexer), x

    def _q_source(self, x: Node) -> Node:
        return normed(self.q_norm, self.q_down.expand(x)) if self.q_down else x

    def picks(self, x: Node) -> Node | None:
        """The keys that each query sees, or None for all."""
        if isinstance(self.indexer, Indexer):
            return self.indexer.expand(x, self._q_source(x))
        return self.indexer.node if self.indexer else None

    def expand(self, x: Node) -> Node:
        source = self._q_source(x)
        latent = scaled(self.latent_scale, normed(self.latent_norm, self.latent.expand(x)))
        q, q_rope, k_rope = self.q.expand(source), self.q_rope.expand(source), self.k_rope.expand(x)
        y = q.latent_attend(q_rope, latent, k_rope, self.keys, self.values, self.scale, self.mask, self.picks(x))
        return self.out.expand(gated_heads(y, self.gate.expand(x).sigmoid(), True) if self.gate else y.merge_heads())

    def needs(self) -> Iterator[Need]:
        yield Need("latent-attention.unit")
        yield from _mask_needs(self.mask)
        heads = (self.q, self.q_rope, self.k_rope)
        projections = (self.q_down, self.latent, self.gate, self.out, *(each.projection for each in heads))
        yield from bias_needs("latent-attention.bias", *projections)
        for each in heads:
            yield from each.qk_norm_needs()
        if self.q_down:
            yield Need("latent-attention.low-rank-query", self.q_down.width)
        if self.gate:
            yield Need("latent-attention.head-gate", weight=self.gate.weight)
        if self.latent_scale is not None:
            yield Need("attention.projection-scale", self.latent_scale)
        if self.q.rotation or self.q_rope.rotation != self.k_rope.rotation:
            yield Need("attention.uneven-rope")
        if not self.q_rope.rotation:
            yield Need("attention.no-rope")

    def sizes(self) -> dict[str, int]:
        return {"head_size": self.q.size + self.q_rope.size, "heads": self.q.count}

    def describe(self) -> str:
        text = f"latent attention, {self.q.count} heads of {self.q.size}+{self.q_rope.size}, rank {self.latent.width}"
        return f"{text}, {self.indexer.describe()}" if self.indexer else text
