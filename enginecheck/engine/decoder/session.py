"""One sequence on an engine, and how a call's ids are cut into steps."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import Backend, SessionMemory
from enginecheck.engine.decoder.pictures import Pictures

Ids = Sequence[int] | NDArray[np.integer]
Logits = NDArray[np.float32]


class ContextFull(ValueError):
    """The ids do not fit into what is left of the context. Nothing was fed."""


class Chunk(NamedTuple):
    """Ids for a session's memory from position `start`. `total` is its length once the whole input is fed."""

    memory: SessionMemory
    start: int
    ids: NDArray[np.int32]
    total: int
    shift: int = 0  # how far the rope's positions are from those, after pictures that took fewer than they have tokens
    pictures: Pictures | None = None

    def cut(self, part: slice) -> "Chunk":
        """For some of the ids."""
        start, pictures = self.start + (part.start or 0), self.pictures and self.pictures.cut(part)
        return self._replace(start=start, ids=self.ids[part], pictures=pictures)


class Feed(NamedTuple):
    """Ids that have been checked, with the pictures among them."""

    ids: NDArray[np.int32]
    pictures: Pictures | None = None


def require_room(context: int, length: int, count: int) -> None:
    """Raises ContextFull unless `count` more tokens fit after `length`."""
    if length + count > context:
        raise ContextFull(
            f"the context is full: it holds {context:,} tokens, and {count:,} more do not fit after {length:,}"
        )


class _Decoder(Protocol):
    context: int
    refill: int | None

    @property
    def backend(self) -> Backend: ...

    def prepared(self, ids: Ids, inputs: Mapping[str, Any], length: int) -> Feed: ...

    def feed_many(self, feeds: Sequence[tuple["Session", Ids | Feed]]) -> Logits: ...


class _Engine(Protocol):
    def _decoder(self, call: str) -> _Decoder: ...

    def feed_many(self, feeds: Sequence[tuple["Session", Ids]]) -> Logits: ...


class Session:
    """One sequence, with a cache of its own."""

    def __init__(self, engine: _Engine) -> None:
        self._engine, self._decoder = engine, engine._decoder("session")
        self._memory = self._decoder.backend.memory()
        self._batch: object = None  # identifies the `feed_many` call that began to feed it last
        # These serve a plan that recomputes its cache when the length passes `Plan.refill`, as LongRoPE does.
        self._early: list[int] = []  # the ids up to that length
        self._beyond = False  # whether the cache was filled for a longer sequence than that
        self._dropped = 0  # the length at which the cache was last dropped
        self._shifts = np.zeros(0, np.int64)  # Chunk.shift after each token, as far as the last feed with pictures

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session cannot be copied or pickled: feed the same ids to a new one")

    @property
    def length(self) -> int:
        """The number of tokens fed so far."""
        return max(self._memory.length, self._dropped)

    def feed(self, ids: Ids, **pictures: Any) -> Logits:
        """Append ids, and give the logits for the last of them. After a ValueError the session is as it was.

        The `pictures` among them are given as `pixel_values` and the other arrays of transformers' processor.
        """
        if pictures:
            return self._decoder.feed_many([(self, self._decoder.prepared(ids, pictures, self.length))])[0]  # type: ignore[no-any-return]
        return self._engine.feed_many([(self, ids)])[0]  # type: ignore[no-any-return]

    def _begin(self, backend: Backend, ids: NDArray[np.int32], pictures: Pictures | None = None) -> Chunk:
        """What must be computed to append `ids`: those, or the whole sequence where the cache is out of date.

        An exception between any two lines leaves a session that the next call can go on with.
        """
        length, refill = self.length, self._decoder.refill
        require_room(self._decoder.context, length, len(ids))
        total = length + len(ids)
        if refill is not None:
            if length <= refill:
                self._early[length:] = ids[: refill - length].tolist()
            if self._beyond != (total > refill) or self._memory.length < length:
                self._dropped = length
                self._memory = backend.memory()
                self._beyond = total > refill
                ids = np.concatenate([np.array(self._early[:length], np.int32), ids])
        self._shifts = shifts = self._shifts[:length]
        shift = int(shifts[-1]) if len(shifts) else 0
        if pictures:
            pictures = pictures._replace(positions=pictures.positions + length + shift)
            after = np.maximum.accumulate(pictures.positions.max(1)) - np.arange(length, total)
            self._shifts = np.concatenate([shifts, np.full(length - len(shifts), shift), after])
            shift = int(after[-1])
        return Chunk(self._memory, total - len(ids), ids, total, shift, pictures)


class Batch:
    """The steps of one `feed_many`, in the order of its feeds."""

    def __init__(self, feeds: Sequence[tuple[Session, Feed]]) -> None:
        self._waiting = deque(feeds)
        self._begun: tuple[Session, Chunk] | None = None  # what is left of a feed that takes several steps
        self._identity = object()
        self.done = 0  # the feeds that have had their last step

    def next_step(self, backend: Backend, most: int) -> tuple[list[Chunk], bool]:
        """Chunks of at most `most` ids in all, and whether they end their feeds. Call it under the lock."""
        chunks: list[Chunk] = []
        while self._begun or self._waiting:
            if self._begun:
                session, chunk = self._begun
                if session._batch is not self._identity:
                    raise RuntimeError(
                        f"another thread fed the session during this call; its length is {session.length}"
                    )
            else:
                session, feed = self._waiting[0]
                session._batch = self._identity
                chunk = session._begin(backend, *feed)
            if len(chunk.ids) > most and chunks:
                break  # it is begun again in the next step, by when another thread may have fed its session
            if not self._begun:
                self._waiting.popleft()
            if len(chunk.ids) > (count := chunk.pictures.step(most) if chunk.pictures else most):
                self._begun = session, chunk.cut(slice(count, None))
                return [chunk.cut(slice(count))], False
            chunks.append(chunk)
            self._begun, self.done, most = None, self.done + 1, most - len(chunk.ids)
        return chunks, True
