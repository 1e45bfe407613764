"""Continuous batching: one thread steps all live requests, a chunk of prefill beside the decoding."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, cast

from enginecheck.engine.backends.base import Backend, Keep, SessionMemory
from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.history import Chunk
from enginecheck.engine.serving.drafting import StepCosts
from enginecheck.engine.serving.limits import CACHED_BYTES, LIVE_BYTES, Busy, Limits, Stats
from enginecheck.engine.serving.prefixes import PrefixCache

if TYPE_CHECKING:
    from enginecheck.engine.serving.request import Request
    from enginecheck.engine.serving.results import StreamEvent

_ALL: "weakref.WeakSet[Scheduler]" = weakref.WeakSet()


class Scheduler:
    """Its thread lives only while there are requests, and takes each turn under the decoder's lock."""

    def __init__(self, decoder: Decoder) -> None:
        self.limits = Limits()
        self.spare = LIVE_BYTES  # stands in for a limit on memory, if it is more than one full context takes
        self._decoder, self._prefixes = decoder, PrefixCache(decoder.recurrent)
        self._requests: tuple[Request, ...] = ()  # the oldest first
        self._shortest_first, self._costs = False, StepCosts()
        self._most = decoder.most_tokens  # that may run. It is lower from a MemoryError until a request ends.
        self._reset()
        _ALL.add(self)

    def _reset(self) -> None:
        self._mutex = threading.RLock()  # for changes to `_requests` and `_thread`
        self._thread: threading.Thread | None = None
        self._signals: SimpleQueue[None] = SimpleQueue()

    def memory_limit(self, backend: Backend) -> int:
        return self.limits.memory or max(backend.memory_bytes(self._decoder.context), self.spare)

    def set_limits(self, limits: Limits) -> None:
        def apply(backend: Backend) -> None:
            self.limits = limits
            self._evict(backend)

        self._decoder.locked(apply)
        self.signal()

    def stats(self) -> Stats:
        backend, requests = self._decoder.backend, self._requests
        running, waiting = self._allotted(backend, requests)
        held = sum(backend.memory_bytes(memory.length) for each in requests if (memory := each.memory))
        return Stats(len(running), len(waiting), held, self._prefixes.size)

    def submit(self, request: "Request") -> None:
        """Queue a request, or raise Busy. A lazy one always waits its turn."""
        self._decoder.require_outside_step()
        with self._mutex:
            running, waiting = self._allotted(self._decoder.backend, (*self._requests, request))
            if request in waiting and len(waiting) > self.limits.waiting and not request.lazy:
                raise Busy(f"the engine is busy: {len(running):,} requests run, and {len(waiting) - 1:,} wait")
            self._start()
            self._requests = (*self._requests, request)
        self.signal()

    def resume(self, request: "Request") -> None:
        """For a reader that is about to wait: the request may be paused, or this process a fork with no thread yet."""
        self._decoder.require_outside_step()
        with self._mutex:
            request.orphaned = False
            if request in self._requests:
                self._start()
        self.signal()

    def signal(self) -> None:
        """Make the thread look again. It takes no lock, so finalisers and signal handlers may call it."""
        if self._thread:
            self._signals.put(None)

    def close(self) -> None:
        """Call it once the decoder is closed. The thread then fails the requests."""
        self._prefixes.clear()
        self.signal()

    def _start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="enginecheck scheduler", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        while True:
            while not self._signals.empty():
                self._signals.get()
            try:
                if self._decoder.locked(self._turn):
                    continue
            except BaseException as error:  # the engine is closed; no reader may be left waiting, whatever it is
                for request in self._requests:
                    self._end(request, error)
            with self._mutex:
                if not self._requests:
                    self._thread = None
                    return
            self._signals.get()

    def _allotted(self, backend: Backend, requests: "Sequence[Request]") -> "tuple[list[Request], list[Request]]":
        """Those that run and those that wait. The oldest go first, so the youngest yield when others grow."""
        live = [each for each in requests if not (each.cancelled or each.paused)]
        room, most = self.memory_limit(backend), min(self.limits.running, self._most)
        for count, request in enumerate(live):
            room -= backend.memory_bytes(request.reserved)
            if count == most or (count and room < 0):
                return live[:count], live[count:]
        return live, []

    def _turn(self, backend: Backend) -> bool:
        """One step. False if there was nothing to do."""
        for request in self._requests:
            if request.cancelled:
                self._end(request, request.reply.ended("cancelled"))
        requests = self._requests
        running, _ = self._allotted(backend, requests)
        if len(running) < len(requests):
            room = self.memory_limit(backend) - sum(backend.memory_bytes(each.reserved) for each in running)
            for request in requests:
                held = request.memory and request not in running
                if held and (room := room - backend.memory_bytes(request.reserved)) < 0:
                    request.release()
        work = self._chunks(backend, running)
        self._evict(backend)
        if work:
            self._step(backend, work, running)
        return bool(running)

    def _chunks(self, backend: Backend, running: "list[Request]") -> "list[tuple[Request, Chunk]]":
        """A token of each request that decodes, and as much prefill as a step has room for, or else drafts."""
        decoder, prefills = self._decoder, [each for each in running if not each.decoding]
        if running and not prefills:
            chances = [each.draft_chances(backend) for each in running]
            counts = self._costs.counts(chances, max(decoder.step_tokens - len(running), 0))
            return [(each, each.drafted(count)) for each, count in zip(running, counts, strict=True)]
        work = [(each, each.chunk(1)) for each in running if each.decoding]
        # By turns, so that a short prompt does not wait for a long one, nor a long one for a stream of short ones.
        self._shortest_first = not self._shortest_first
        if self._shortest_first and len(prefills) > 1:
            prefills.sort(key=lambda each: each.remaining(self._prefixes))
        room = decoder.most_tokens - len(work)
        budget = min(decoder.step_tokens // (2 if work else 1), room)
        for request in prefills:
            if budget <= 0:
                break
            try:
                if not request.memory:
                    request.start(backend, self._prefixes, self._requests)
                if request.encode_tile(backend, chunk := request.chunk(budget)):
                    break
            except Exception as error:
                self._end(request, error)
                continue
            if len(chunk.ids) <= room:
                work.append((request, chunk))
                budget, room = budget - len(chunk.ids), room - len(chunk.ids)
            elif request is prefills[0]:  # a picture whose tokens see each other needs a step of its own
                return [(request, chunk)]
        return work

    def _evict(self, backend: Backend) -> None:
        """The prefix cache gets the memory that the requests leave."""
        if len(self._prefixes):
            held = sum(backend.memory_bytes(each.reserved) for each in self._requests if each.memory)
            self._prefixes.shrink(self.memory_limit(backend) - held, self.limits.prefixes)
            if self.limits.memory is None:
                self._prefixes.shrink(CACHED_BYTES, self.limits.prefixes, least=1)

    def _make_room(self, running: "list[Request]") -> bool:
        """The system has less memory than the limit. Free some, unless one request holds all that there is."""
        holders = [each for each in self._requests if each.memory]
        if len(self._prefixes):
            self._prefixes.clear()
        elif len(holders) < 2:
            return False
        elif idle := [each for each in holders if each not in running]:
            idle[-1].release()
        else:
            holders[-1].release()
            self._most = running.index(holders[-1])
        return True

    def _step(self, backend: Backend, work: "list[tuple[Request, Chunk]]", running: "list[Request]") -> None:
        wanted = [max(chunk.end + 1 - request.history.length, 0) for request, chunk in work]  # the rows of logits
        keep: Keep = "all" if max(wanted) > 1 else "last" if any(wanted) else "none"
        chunks = [(cast(SessionMemory, request.memory), chunk) for request, chunk in work]
        alone, began = work[0][0].lookup if len(work) == 1 and work[0][0].decoding else None, time.perf_counter()
        try:
            self._decoder.step(backend, chunks, keep)
            logits = self._decoder.kept_logits(backend)
        except Exception as error:
            # A step that fails changes nothing, so the next turn can try again, or each request alone.
            if keep == "all":
                self._step(backend, [(request, request.chunk(1)) for request, _ in work], running)
                return
            if isinstance(error, MemoryError) and self._make_room(running):
                return
            if len(work) == 1:
                self._end(work[0][0], error)
                return
            for request, chunk in work:
                if request.memory:
                    self._step(backend, [(request, chunk)], running)
            return
        if alone:
            self._costs.note(alone, wanted[0], time.perf_counter() - began)
        for (request, chunk), count in zip(work, wanted, strict=True):
            own, logits = logits[:count], logits[max(count, 1) :]
            try:
                for event in request.stepped(backend, self._prefixes, chunk, own):
                    self._send(backend, request, event)
            except Exception as error:
                self._end(request, error)

    def _send(self, backend: Backend, request: "Request", event: "StreamEvent") -> None:
        if not event.finish_reason:
            request.send(event)
            return
        if prefix := request.prefix():
            request.release()
            self._prefixes.add(prefix)
            self._evict(backend)
        self._end(request, event)

    def _end(self, request: "Request", last: "StreamEvent | BaseException") -> None:
        """Its place and its memory are free before its reader hears of the end."""
        request.release()
        self._most = self._decoder.most_tokens
        with self._mutex:
            self._requests = tuple(each for each in self._requests if each is not request)
        request.send(last)

    def _orphan_all(self) -> None:
        for request in self._requests:
            request.orphaned = True


def _after_fork() -> None:
    """The child has only the thread that forked. A request goes on there only if that reads it."""
    for scheduler in _ALL:
        scheduler._reset()
        scheduler._orphan_all()


@atexit.register
def _before_exit() -> None:
    """A request that nobody reads must not be in a step while the interpreter shuts down."""
    for scheduler in list(_ALL):
        if scheduler._requests:
            scheduler._orphan_all()
            with suppress(RuntimeError):  # it is closed
                scheduler._decoder.locked(lambda _: None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
