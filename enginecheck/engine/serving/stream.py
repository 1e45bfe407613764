"""The reader's end of a request."""

from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any, NoReturn, Self

from enginecheck.engine.lock import T
from enginecheck.engine.serving.request import Request
from enginecheck.engine.serving.results import Completion, StreamEvent
from enginecheck.engine.serving.scheduler import Scheduler

if TYPE_CHECKING:
    from collections.abc import Generator
    from queue import SimpleQueue


class Stream:
    """A reply's events, under `for` or `async for`. It has one reader at a time.

    The request runs whether or not it is read. It is cancelled when the stream is dropped, when its `with` block ends,
    and when a wait for an event is interrupted.
    """

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request
        self.prompt_tokens = request.reply.prompt_tokens
        self._events: list[StreamEvent] = []
        self._end: StreamEvent | BaseException | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a stream cannot be copied or pickled: its `result()` can")

    def cancel(self) -> None:
        """End the request after the step that is under way, and free its cache. Any thread may call it, at any time."""
        self._request.cancelled = True
        self._scheduler.signal()

    __del__ = cancel

    def result(self) -> Completion:
        """Wait for the whole reply, with the events that were read already. `await stream` is the same."""
        if not self._request.ended:
            self._get(self._request.over)  # so that this thread is not woken for each token
        for _ in self:
            pass
        if not isinstance(last := self._end, StreamEvent):
            raise last  # type: ignore[misc]
        assert last.finish_reason and last.usage
        events = self._events
        return Completion(
            "".join(each.text for each in events),
            "".join(each.reasoning for each in events),
            tuple(chain.from_iterable(each.tool_calls for each in events)),
            tuple(chain.from_iterable(each.ids for each in events)),
            tuple(chain.from_iterable(each.logprobs for each in events)),
            last.finish_reason,
            last.usage,
        )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> StreamEvent:
        if self._end is not None:
            raise StopIteration
        item = self._get(self._request.events)
        if isinstance(item, BaseException):
            self._end = item
            raise item
        self._events.append(item)
        self._end = item if item.finish_reason else None
        return item

    def _get(self, queue: "SimpleQueue[T]") -> T:
        try:
            if queue.empty() or self._request.lazy:
                self._scheduler.resume(self._request)
            item = queue.get()
            if self._request.lazy:  # taking an event may have ended its pause
                self._scheduler.signal()
            return item
        except BaseException:
            self.cancel()
            raise

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StreamEvent:
        import asyncio

        if self._end is not None:
            raise StopAsyncIteration
        request = self._request
        try:
            while request.events.empty():
                arrived = asyncio.Event()
                request.notify = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
                self._scheduler.resume(request)
                if request.events.empty():
                    await arrived.wait()
        except BaseException:
            self.cancel()
            raise
        finally:
            request.notify = None
        return next(self)

    def __await__(self) -> "Generator[Any, None, Completion]":
        async def whole() -> Completion:
            async for _ in self:
                pass
            return self.result()

        return whole().__await__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
