"""One sequence on an engine, and how a call's ids are cut into steps."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import Backend, Memory

Ids = Sequence[int] | NDArray[np.integer]
Logits = NDArray[np.float32]


class ContextFull(ValueError):
    """The ids do not fit into what is left of the context. Nothing was fed."""


class Part(NamedTuple):
    """Ids for a session's memory from position `start`. `total` is its length once the whole input is fed."""

    memory: Memory
    start: int
    ids: NDArray[np.int32]
    total: int


class _Engine(Protocol):
    context: int
    _refill: int | None

    def _open(self) -> Backend: ...

    def feed_many(self, feeds: Sequence[tuple["Session", Ids]]) -> Logits: ...


class Session:
    """One sequence, with a cache of its own."""

    def __init__(self, engine: _Engine) -> None:
        self._engine = engine
        self._memory = engine._open().memory()
        self._batch: object = None  # stands for the call that began to feed it last
        # These serve a plan that refills its cache when the length passes `engine._refill`.
        self._early: list[int] = []  # the ids up to that length
        self._beyond = False  # whether the cache was filled for a longer sequence than that
        self._dropped = 0  # the length at which the cache was last dropped

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session cannot be copied or pickled: feed the same ids to a new one")

    @property
    def length(self) -> int:
        """The number of tokens fed so far."""
        return max(self._memory.length, self._dropped)

    def feed(self, ids: Ids) -> Logits:
        """Append ids, and give the logits for the last of them. After a ValueError the session is as it was."""
        return self._engine.feed_many([(self, ids)])[0]  # type: ignore[no-any-return]

    def _require_room(self, count: int) -> None:
        if self.length + count > (context := self._engine.context):
            raise ContextFull(
                f"the context is full: it holds {context:,} tokens, and {count:,} more do not fit after {self.length:,}"
            )

    def _begin(self, backend: Backend, ids: NDArray[np.int32]) -> Part:
        """What must be computed to append `ids`: those, or the whole sequence where the cache is out of date.

        An exception between any two lines leaves a session that the next call can go on with.
        """
        self._require_room(len(ids))
        length, refill = self.length, self._engine._refill
        total = length + len(ids)
        if refill is not None:
            if length <= refill:
                self._early[length:] = ids[: refill - length].tolist()
            if self._beyond != (total > refill) or self._memory.length < length:
                self._dropped = length
                self._memory = backend.memory()
                self._beyond = total > refill
                ids = np.concatenate([np.array(self._early[:length], np.int32), ids])
        return Part(self._memory, total - len(ids), ids, total)


class Batch:
    """The steps of one `feed_many`, in the order of its feeds."""

    def __init__(self, feeds: Sequence[tuple[Session, NDArray[np.int32]]]) -> None:
        self._waiting = deque(feeds)
        self._begun: tuple[Session, Part] | None = None  # what is left of a feed that takes several steps
        self._token = object()
        self.done = 0  # the feeds that have had their last step

    def next_step(self, backend: Backend, most: int) -> tuple[list[Part], bool]:
        """Parts of at most `most` ids in all, and whether they end their feeds. Call it in that step's turn."""
        parts: list[Part] = []
        while self._begun or self._waiting:
            if self._begun:
                session, part = self._begun
                if session._batch is not self._token:
                    raise RuntimeError(
                        f"another thread fed the session during this call; its length is {session.length}"
                    )
            else:
                session, ids = self._waiting[0]
                session._batch = self._token
                part = session._begin(backend, ids)
            if len(part.ids) > most and parts:
                break  # it is begun again in the next turn, by when another thread may have fed its session
            if not self._begun:
                self._waiting.popleft()
            if len(part.ids) > most:
                self._begun = session, part._replace(start=part.start + most, ids=part.ids[most:])
                return [part._replace(ids=part.ids[:most])], False
            parts.append(part)
            self._begun, self.done, most = None, self.done + 1, most - len(part.ids)
        return parts, True
