"""DeepSeek-V4's attention: a short window of keys, beside entries that each compress a run of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from enginecheck.lowering.units.base import Mismatch, Need, Unit, constant, unwrap, view
from enginecheck.lowering.units.parts import Linear, Normalization, Rotation, bias_needs, normed
from enginecheck.program import Mask, Rope
from enginecheck.program import TracedTensor as Node
from enginecheck.program.sparse import compress, compressed_attend, grouped_linear, select, trailing_rope


@dataclass(eq=False, repr=False)
class Compressor(Unit):
    """One entry of `size` values for each run of tokens, rotated by the position of the run's first."""

    values: Linear
    gates: Linear
    position_bias: Node
    size: int
    norm: Normalization | None

    @classmethod
    def match(cls, node: Node) -> Self:
        norm, node = Normalization.peel(unwrap(unwrap(node, "trailing_rope"), "reshape"))
        values, _ = Linear.match(unwrap(node, "compress"))
        return cls(values, Linear.match(node.inputs[1])[0], constant(node.inputs[2]), node.size(), norm)

    @property
    def ratio(self) -> int:
        """The tokens in a run."""
        return self.position_bias.size(0)

    def expand(self, x: Node, rope: Rope) -> Node:
        entries = compress(self.values.expand(x), self.gates.expand(x), self.position_bias, self.size)
        return trailing_rope(normed(self.norm, entries).split_heads(1), rope, 1 - self.ratio)

    def needs(self) -> Iterator[Need]:
        overlaps = self.values.width > self.size
        yield Need(f"compressed-attention.{'overlapping-runs' if overlaps else 'runs'}", self.ratio)

    def describe(self) -> str:
        return f"an entry for {self.ratio} tokens"


@dataclass(eq=False, repr=False)
class EntryIndexer(Unit):
    """Picks the `top` entries for each query, by small queries and compressed keys of its own."""

    q: Linear
    keys: Compressor
    weights: Linear
    top: int

    @classmethod
    def match(cls, node: Node) -> Self:
        q, _ = Linear.match(unwrap(unwrap(unwrap(node, "select"), "trailing_rope"), "reshape"))
        return cls(q, Compressor.match(node.inputs[1]), Linear.match(node.inputs[2])[0], node.attrs["top"])

    def expand(self, x: Node, q_source: Node, rope: Rope, ratio: int) -> Node:
        q = trailing_rope(self.q.expand(q_source).split_heads(self.weights.width), rope)
        return select(q, self.keys.expand(x, rope), self.weights.expand(x), self.top, ratio)

    def needs(self) -> Iterator[Need]:
        yield Need("attention.sparse-indexer", (self.top + 1) * self.keys.ratio - 1)

    def describe(self) -> str:
        return f"indexer of {self.top} entries"


@dataclass(eq=False, repr=False)
class CompressedAttention(Unit):
    """All heads share one vector as key and value. Their results are rotated back, and projected in groups."""

    q_down: Linear
    q_norm: Normalization | None
    q: Linear
    head_norm: Normalization | None
    kv: Linear
    kv_norm: Normalization | None
    rotation: Rotation
    compressor: Compressor | None
    indexer: EntryIndexer | None
    sinks: Node
    scale: float
    mask: Mask
    grouped: Node
    out: Linear

    @classmethod
    def match(cls, node: Node) -> tuple[Self, Node]:
        out, grouped = Linear.match(node)
        node = unwrap(unwrap(unwrap(grouped, "grouped_linear"), "reshape"), "trailing_rope")
        rotated = unwrap(node, "compressed_attend")
        head_norm, heads = Normalization.peel(unwrap(rotated, "trailing_rope"))
        q, source = Linear.match(unwrap(heads, "reshape"))
        q_norm, source = Normalization.peel(source)
        q_down, x = Linear.match(source)
        kv, entries, picks, sinks = node.inputs[1:]
        kv_norm, kv = Normalization.peel(unwrap(unwrap(kv, "trailing_rope"), "reshape"))
        compressor, indexer = entries and Compressor.match(entries), picks and EntryIndexer.match(picks)
        if indexer and indexer.keys.ratio != compressor.ratio:
            raise Mismatch(picks)
        keys = (Linear.match(kv)[0], kv_norm, Rotation(rotated.attrs["rope"], rotated.size()), compressor, indexer)
        scores = (constant(sinks), node.attrs["scale"], node.attrs["mask"])
        return cls(q_down, q_norm, q, head_norm, *keys, *scores, view(grouped.inputs[1]), out), x

    @property
    def count(self) -> int:
        """The number of query heads."""
        return self.sinks.size()

    def expand(self, x: Node) -> Node:
        rope, source = self.rotation.rope, normed(self.q_norm, self.q_down.expand(x))
        q = trailing_rope(normed(self.head_norm, self.q.expand(source).split_heads(self.count)), rope)
        kv = trailing_rope(normed(self.kv_norm, self.kv.expand(x)).split_heads(1), rope)
        entries, ratio = (self.compressor.expand(x, rope), self.compressor.ratio) if self.compressor else (None, 1)
        picks = self.indexer.expand(x, source, rope, ratio) if self.indexer else None
        y = compressed_attend(q, kv, entries, picks, self.sinks, self.scale, self.mask, ratio)
        return self.out.expand(grouped_linear(trailing_rope(y, rope, inverse=True).merge_heads(), self.grouped))

    def needs(self) -> Iterator[Need]:
        yield Need("compressed-attention.unit")
        yield from bias_needs("attention.bias", *(each for each in self.parts() if isinstance(each, Linear)))
        if not self.mask.causal:  # also in an encoder, since the entries stay causal
            yield Need("compressed-attention.bidirectional")

    def sizes(self) -> dict[str, int]:
        return {"head_size": self.kv.width, "heads": self.count, "kv_heads": 1}

    def describe(self) -> str:
        text = f"compressed attention, {self.count} heads of {self.kv.width}, window {self.mask.window}"
        return ", ".join([text, *(each.describe() for each in (self.compressor, self.indexer) if each)])
