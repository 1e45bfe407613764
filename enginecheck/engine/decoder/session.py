"""One sequence on an engine, and how a call's ids are cut into steps."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import Backend, SessionMemory
from enginecheck.engine.decoder.history import Chunk, Feed, History, RopeThresholds
from enginecheck.engine.lock import T

Ids = Sequence[int] | NDArray[np.integer]
Logits = NDArray[np.float32]


class ContextFull(ValueError):
    """The ids do not fit into what is left of the context. Nothing was fed."""


def require_room(context: int, length: int, count: int) -> None:
    """Raises ContextFull unless `count` more tokens fit after `length`."""
    if length + count > context:
        raise ContextFull(
            f"the context is full: it holds {context:,} tokens, and {count:,} more do not fit after {length:,}"
        )


class _Decoder(Protocol):
    context: int
    recurrent: bool
    ropes: RopeThresholds

    @property
    def backend(self) -> Backend: ...

    def locked(self, work: Callable[[Backend], T]) -> T: ...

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
        self._history = History(self._decoder.ropes)  # longer than the session during a feed, or after a failed one
        self._dropped = 0  # the length at which the cache was last dropped; the next feed computes it again

    def __reduce__(self) -> NoReturn:
        raise TypeError("a session cannot be copied or pickled: use `fork`")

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

    def fork(self) -> "Session":
        """A new session that has been fed the same. The two go on apart, and share the full pages of the cache."""
        other = Session(self._engine)

        def copy(backend: Backend) -> None:
            other._memory = backend.fork(self._memory, self._memory.length)
            other._history, other._dropped = self._history, self._dropped

        self._decoder.locked(copy)
        return other

    def truncate(self, length: int) -> None:
        """Go back to the first `length` tokens, as if no more had been fed.

        The next feed computes them again if the model has a recurrent state, if the rest changed their rope, or if
        sliding layers have dropped the window before `length`.
        """

        def rewind(backend: Backend) -> None:
            if isinstance(length, bool) or not isinstance(length, Integral) or not 0 <= length <= self.length:
                raise ValueError(f"length must be a whole number from 0 to the session's {self.length}, not {length!r}")
            history, valid = self._history.truncated(int(length))
            memory = self._memory
            if valid < memory.length:
                rewinds = valid >= max(memory.earliest, 1) and not self._decoder.recurrent
                memory = backend.fork(memory, valid) if rewinds else backend.memory()
            # One call of a C function, so that no exception can come between the four.
            vars(self).update(_history=history, _memory=memory, _dropped=int(length), _batch=None)

        self._decoder.locked(rewind)

    def _begin(self, backend: Backend, feed: Feed) -> None:
        """Add a feed to the history, which steps then catch up with.

        An exception between any two lines leaves a session that the next call can go on with.
        """
        length = self.length
        require_room(self._decoder.context, length, len(feed.ids))
        history = self._history.cut(length)
        if history.refills(length + len(feed.ids)):
            self._dropped = length
            self._memory = backend.memory()
        self._history = history.extended(feed)


class Batch:
    """The steps of one `feed_many`, in the order of its feeds."""

    def __init__(self, feeds: Sequence[tuple[Session, Feed]]) -> None:
        self._feeds = feeds
        self._begun = False  # whether the next feed has had a step
        self._identity = object()
        self.done = 0  # the feeds that have had their last step

    def next_step(self, backend: Backend, most: int) -> tuple[list[tuple[SessionMemory, Chunk]], bool]:
        """Chunks of at most `most` ids in all, and whether they end their feeds. Call it under the lock."""
        chunks: list[tuple[SessionMemory, Chunk]] = []
        while self.done < len(self._feeds):
            session, feed = self._feeds[self.done]
            if not self._begun:
                session._batch = self._identity
                session._begin(backend, feed)
            elif session._batch is not self._identity:
                raise RuntimeError(f"another thread fed the session during this call; its length is {session.length}")
            memory, history = session._memory, session._history
            if chunks and history.length - memory.length > most:
                break  # it is begun again in the next step, by when another thread may have fed its session
            chunk = history.rest(memory.length).step(most)
            if chunk.end < history.length:
                if chunks:
                    break
                self._begun = True
                return [(memory, chunk)], False
            chunks.append((memory, chunk))
            self._begun, self.done, most = False, self.done + 1, most - len(chunk.ids)
        return chunks, True
