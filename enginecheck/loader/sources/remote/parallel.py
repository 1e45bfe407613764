"""Several requests at a time, with their answers in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

S = TypeVar("S")
T = TypeVar("T")


def side_by_side(
    work: Callable[[S], T], items: Iterable[S], threads: int = 16, ahead: int | None = None
) -> Iterator[T]:
    """`work` for each item. With `ahead`, no more answers than that are held at once."""
    pool = ThreadPoolExecutor(threads, "enginecheck-fetch")
    waiting: deque[Future[T]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) == ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
