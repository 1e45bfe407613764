"""A request as the scheduler sees it: a sequence to compute, a reply to hand logits to, and a queue of events."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, cast

import numpy as np

from enginecheck.engine.backends.base import Backend, SessionMemory
from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.history import Chunk, Feed, History
from enginecheck.engine.decoder.session import Logits
from enginecheck.engine.serving.drafting import LONGEST, Lookup
from enginecheck.engine.serving.prefixes import Keys, Prefix, PrefixCache
from enginecheck.engine.serving.reply import ReplyState
from enginecheck.engine.serving.results import StreamEvent

if TYPE_CHECKING:
    from enginecheck.engine.vision.vision import Tile

RESERVED_TOKENS = 256  # of a reply, for which there must be memory before the request starts
PROMPT_TAIL = 8  # a chat's next turn may spell so many of this prompt's last tokens otherwise, such as `<think>`


class Request:
    """The `tiles` of its pictures go through the tower only when a step needs their rows.

    A `lazy` one pauses while its reader is so many events behind. Other threads set `cancelled`, `orphaned` and
    `notify`, and read `events`, `over` and `ended`; all else is the scheduler's.
    """

    def __init__(
        self,
        decoder: Decoder,
        feed: Feed,
        tiles: "Sequence[Tile]",
        reply: ReplyState,
        cached: bool,
        lazy: int = 0,
        drafts: bool = True,
    ) -> None:
        self.reply, self.cached, self.lazy = reply, cached, lazy
        self.history = History(decoder.ropes).extended(feed)
        self.memory: SessionMemory | None = None  # None until it starts, and after it had to give its memory up
        self.events: SimpleQueue[StreamEvent | BaseException] = SimpleQueue()
        self.over: SimpleQueue[None] = SimpleQueue()  # gets an item once it has `ended`
        self.ended = False
        self.notify: Callable[[], object] | None = None  # called after each event
        self.cancelled = False
        self.orphaned = False  # its reader may be gone: the process has forked, or is exiting
        exact = decoder.backend.batch_invariant and not decoder.recurrent
        self.lookup = Lookup(feed.ids) if drafts and exact else None  # None if it takes no drafts
        self._decoder = decoder
        self._snapshots: list[int] = []  # the lengths at which a memory that cannot rewind goes to the prefix cache
        self._expected: int | None = None  # the positions that the prefix cache had when it was first asked
        self._started = False
        self._tiles: list[tuple[range, Tile]] = []  # those that the tower has yet to see, with their rows
        self._marks = np.zeros((len(feed.ids), 2), np.int64)  # each token's tile, and the later tokens that it sees
        if pictures := feed.pictures:
            ends = np.cumsum([tile.tokens for tile in tiles]).tolist()
            self._tiles = [(range(end - tile.tokens, end), tile) for end, tile in zip(ends, tiles, strict=True)]
            digests = [_digest(tile) if cached else 1 for tile in tiles]
            self._marks[pictures.source >= 0, 0] = np.repeat(digests, [tile.tokens for tile in tiles])
            self._marks[:, 1] = pictures.ahead

    @property
    def paused(self) -> bool:
        return self.orphaned or 0 < self.lazy <= self.events.qsize()

    @property
    def reserved(self) -> int:
        """The length for which it needs memory."""
        return max(self.history.length, self.reply.prompt_tokens + min(self.reply.most - 1, RESERVED_TOKENS))

    @property
    def decoding(self) -> bool:
        """Whether all that it has yet to compute is the token that it drew last."""
        return bool(self.memory and self.memory.length + 1 == self.history.length > self.reply.prompt_tokens)

    def draft_chances(self, backend: Backend) -> list[float]:
        """As `Lookup.chances`, for a draft within the reply's length, the reserved memory and the rope's regime."""
        history, reserved = self.history, backend.memory_bytes(self.reserved)

        def too_long(count: int) -> bool:
            return backend.memory_bytes(history.length + count) > reserved or not history.steady(count)

        most = min(self.reply.prompt_tokens + self.reply.most - 1 - history.length, LONGEST)
        if most and too_long(most):
            most = bisect_left(range(1, most), True, key=too_long)
        return self.lookup.chances(most) if self.lookup else []

    def drafted(self, count: int) -> Chunk:
        """Its part of a step while it is `decoding`: its last token, and a draft of `count`."""
        chunk = self.chunk(1)
        if not (count and self.lookup):
            return chunk
        return chunk._replace(ids=np.append(chunk.ids, self.lookup.draft(count)), total=chunk.total + count)

    def remaining(self, prefixes: PrefixCache) -> int:
        """About how many tokens must be computed before the next is drawn."""
        if self.memory:
            return self.history.length - self.memory.length
        if self._expected is None:
            self._expected = prefixes.find(self._keys()[:-1])[1] if self.cached else 0
        return self.history.length - self._expected

    def prefix(self) -> Prefix | None:
        """What it has computed so far, if other requests may use that."""
        if not (self.cached and self.memory and self.memory.length):
            return None
        return Prefix(self._keys()[: self.memory.length], self.memory)

    def start(self, backend: Backend, prefixes: PrefixCache, others: "Iterable[Request]") -> None:
        """Take a memory, with as much of the sequence as the prefix cache or one of the `others` has computed."""
        found, length, shared = None, 0, 0
        if self.cached:  # the last token is computed in any case, for its logits
            found, length, shared = prefixes.find(self._keys()[:-1], filter(None, map(Request.prefix, others)))
        if found and (length := self._outside_pictures(length)) >= max(found.memory.earliest, 1):
            prefixes.touch(found)
            with suppress(MemoryError):  # its first step then makes room
                self.memory = backend.fork(found.memory, length)
        self.memory = self.memory or backend.memory()
        length = self.memory.length
        if not self._started:
            self._started, self.reply.cached_tokens = True, length
        prompt, recurrent = self.reply.prompt_tokens, self._decoder.recurrent
        if self.cached and (recurrent or 0 < self._decoder.window < prompt + self.reply.most):
            # Where it parts from an earlier request, as after a system prompt, the next is likely to part too.
            end = max(prompt - PROMPT_TAIL, prompt // 2) if recurrent else prompt  # sliding caches go back by REWIND
            wanted = {end, *[shared] * (shared > length + PROMPT_TAIL)}
            self._snapshots = sorted(each for each in set(map(self._outside_pictures, wanted)) if each > length)

    def chunk(self, most: int) -> Chunk:
        """Its part of a step, of about `most` tokens."""
        length = cast(SessionMemory, self.memory).length
        return self.history.rest(length).step(min([most, *(each - length for each in self._snapshots[:1])]))

    def encode_tile(self, backend: Backend, chunk: Chunk) -> bool:
        """Run the tower on one tile whose rows the chunk lacks. False if there is none."""
        if pictures := chunk.pictures:
            used = pictures.source[pictures.source >= 0]
            for place, (rows, tile) in enumerate(self._tiles if len(used) else ()):
                if rows.start <= used[-1] and used[0] < rows.stop:
                    self._decoder.run_tower(backend, tile, pictures.rows[rows.start : rows.stop])
                    del self._tiles[place]
                    return True
        return False

    def stepped(self, backend: Backend, prefixes: PrefixCache, chunk: Chunk, logits: Logits) -> Iterator[StreamEvent]:
        """Go on after a step, with the `logits` of the sequence's last token, if that was in it, and of any draft."""
        memory = cast(SessionMemory, self.memory)
        if self._snapshots[:1] == [memory.length]:
            del self._snapshots[0]
            with suppress(MemoryError):
                prefixes.add(Prefix(self._keys()[: memory.length], backend.fork(memory, memory.length)))
        if len(logits) > 1 and not np.isfinite(logits[:, 0]).all():
            # A value that is not finite spoils the rows before its own too, since its weight of 0 gives NaN.
            memory.length, self.lookup = chunk.start, None
            return
        for row in logits:
            memory.length = length = self.history.length
            event = self.reply.add(row)
            if not event.finish_reason:
                if self.history.refills(length + 1):
                    self.release()
                self.history = self.history.extended(Feed(np.array(event.ids, np.int32)))
                if self.lookup:
                    self.lookup.add(event.ids[0])
            yield event
            if event.finish_reason or length == chunk.end or chunk.ids[length - chunk.start] != event.ids[0]:
                return

    def release(self) -> None:
        """Give up the memory. If the request goes on, it computes its tokens again."""
        self.memory, self._expected = None, None

    def send(self, item: StreamEvent | BaseException) -> None:
        self.events.put(item)
        if isinstance(item, BaseException) or item.finish_reason:
            self.ended = True
            self.over.put(None)
        if notify := self.notify:
            with suppress(RuntimeError):  # the reader's event loop is closed
                notify()

    def _keys(self) -> Keys:
        """Each position's token, rope regime and marks. Image tokens share one id, so their pixels tell them apart."""
        keys = np.zeros((self.history.length, 4), np.int64)
        for chunk in self.history.chunks:
            keys[chunk.start : chunk.end, 0] = chunk.ids
            keys[chunk.start : chunk.end, 1] = self.history.ropes.regime(chunk)
        keys[: len(self._marks), 2:] = self._marks
        return keys

    def _outside_pictures(self, length: int) -> int:
        """The most up to `length` that does not part tokens which see each other."""
        while 0 < length <= len(self._marks) and self._marks[length - 1, 1]:
            length -= 1
        return length


def _digest(tile: "Tile") -> int:
    """Of the pixels and their shape. It is never 0, which marks text."""
    pixels = np.ascontiguousarray(tile.pixels())
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.data)
    return int.from_bytes(digest.digest()[:8], signed=True) or 1
