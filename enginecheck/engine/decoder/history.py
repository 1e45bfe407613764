"""What a sequence was fed, in enough detail to compute its cache again, or to tell that another's cache will do."""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.decoder.pictures import Pictures
from enginecheck.lowering import Plan


class Feed(NamedTuple):
    """Ids that have been checked, with the pictures among them."""

    ids: NDArray[np.int32]
    pictures: Pictures | None = None


class Chunk(NamedTuple):
    """Ids from position `start`. `total` is the sequence's length once their whole input is fed."""

    start: int
    ids: NDArray[np.int32]
    total: int
    shift: int = 0  # how far the rope's positions are from those, after pictures that took fewer than they have tokens
    pictures: Pictures | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.ids)

    def cut(self, part: slice) -> "Chunk":
        """For some of the ids."""
        pictures = self.pictures and self.pictures.cut(part)
        return Chunk(self.start + (part.start or 0), self.ids[part], self.total, self.shift, pictures)

    def step(self, most: int) -> "Chunk":
        """The first ids, for a step of `most`. They are more only if it begins with that many that see each other."""
        count = self.pictures.step(most) if self.pictures else most
        return self if count >= len(self.ids) else self.cut(slice(count))

    def next_shift(self) -> int:
        """The shift of the text that follows."""
        return int(self.pictures.positions.max()) + 1 - self.end if self.pictures else self.shift


class RopeThresholds(NamedTuple):
    """The lengths beyond which a plan's ropes change: at each token if dynamic, and once if LongRoPE."""

    dynamic: int | None
    longrope: tuple[int, ...]
    refill: int | None

    def regime(self, chunk: Chunk) -> int:
        """Equal for chunks that get the same rotation at the same position."""
        length = chunk.total + chunk.shift
        if self.dynamic is not None and length > self.dynamic:
            return length
        return max((each + 1 for each in self.longrope if length > each), default=0)


def rope_thresholds(plan: Plan) -> RopeThresholds:
    ropes = {node.attrs["rope"] for node in plan.graph if node.op == "rope"}
    dynamic = min((rope.original for rope in ropes if rope.scaling == "dynamic"), default=None)
    return RopeThresholds(dynamic, tuple(rope.original for rope in ropes if rope.scaling == "longrope"), plan.refill)


class History(NamedTuple):
    """A sequence as the chunks that compute it. Feeds of text in one rope regime are joined into one."""

    ropes: RopeThresholds
    chunks: tuple[Chunk, ...] = ()

    @property
    def length(self) -> int:
        return self.chunks[-1].end if self.chunks else 0

    def rest(self, position: int) -> Chunk:
        """The chunk that holds this position, from there on."""
        chunk = self.chunks[bisect_right(self.chunks, position, key=lambda each: each.start) - 1]
        return chunk.cut(slice(position - chunk.start, None))

    def refills(self, total: int) -> bool:
        """Whether the cache is on the other side of `Plan.refill` from a sequence of this length."""
        refill = self.ropes.refill
        return refill is not None and bool(self.chunks) and (self.chunks[0].total > refill) != (total > refill)

    def steady(self, count: int) -> bool:
        """Whether one step can take the last token and `count` more, with the ropes that a step for each would have."""
        last, regime = self.chunks[-1], self.ropes.regime
        return regime(last._replace(total=last.total + count)) == regime(last) and not self.refills(last.total + count)

    def extended(self, feed: Feed) -> "History":
        """After one more feed. If that `refills`, the cache must be dropped."""
        (ids, pictures), start = feed, self.length
        shift = self.chunks[-1].next_shift() if self.chunks else 0
        chunk = Chunk(start, ids, start + len(ids), shift)
        if pictures:
            chunk = chunk._replace(pictures=pictures._replace(positions=pictures.positions + start + shift))
            chunk = chunk._replace(shift=chunk.next_shift())
        return (self._refilled(chunk.total) if self.refills(chunk.total) else self)._with([chunk])

    def cut(self, length: int) -> "History":
        """What the first positions of the cache hold."""
        if length >= self.length:
            return self
        chunks = [each for each in self.chunks if each.start < length]
        return History(self.ropes, (*chunks[:-1], *(last.cut(slice(length - last.start)) for last in chunks[-1:])))

    def truncated(self, length: int) -> "tuple[History, int]":
        """As if the feeds had ended at `length`, and the number of positions that the two caches have in common."""
        if not (history := self.cut(length)).chunks:
            return history, 0
        *earlier, last = history.chunks
        if last.pictures and last.pictures.ahead[-1]:
            first = last.start + int(np.flatnonzero(np.append(0, last.pictures.ahead) == 0)[-1])
            raise ValueError(
                f"a length of {length:,} ends inside a picture whose tokens see each other: "
                f"use {first:,} or {length + int(last.pictures.ahead[-1]):,}"
            )
        shortened = last._replace(total=length, shift=last.next_shift())
        result = History(self.ropes, (*earlier, shortened))
        if history.refills(length):
            return result._refilled(length), 0
        return result, length if self.ropes.regime(shortened) == self.ropes.regime(last) else last.start

    def _refilled(self, total: int) -> "History":
        return History(self.ropes)._with(chunk._replace(total=total) for chunk in self.chunks)

    def _with(self, more: Iterable[Chunk]) -> "History":
        chunks, regime = list(self.chunks), self.ropes.regime
        for chunk in more:
            if chunks and not (chunk.pictures or chunks[-1].pictures) and regime(chunk) == regime(chunks[-1]):
                chunks[-1] = Chunk(chunks[-1].start, np.concatenate((chunks[-1].ids, chunk.ids)), *chunk[2:])
            else:
                chunks.append(chunk)
        return History(self.ropes, tuple(chunks))
