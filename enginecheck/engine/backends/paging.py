"""Which pages a session holds: all of those of the full caches, and the latest of those of the sliding ones."""

from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, TypeVar

from enginecheck.engine.calls import Cache, Routine
from enginecheck.examine.footprint import REWIND, sliding_positions

Page = TypeVar("Page")


class Pages(NamedTuple, Generic[Page]):
    """For each run of positions, a page of the full caches and one of the sliding caches, as the kernels' table has.

    A kind of cache that the model lacks has None, and so have the sliding caches in the first `dropped` runs.
    """

    runs: tuple[tuple[Page | None, Page | None], ...] = ()
    dropped: int = 0

    def table(self, address: Callable[[Page], int]) -> list[int]:
        return [0 if page is None else address(page) for run in self.runs for page in run]

    def held(self) -> Iterator[tuple[Page, int]]:
        """Each page, with 1 if it is of the sliding caches and else 0."""
        return ((page, kind) for run in self.runs for kind, page in enumerate(run) if page is not None)


class Paging:
    """Pages of `positions`, in which an entry of a cache takes `entry_bytes`. The sliding caches keep one window."""

    def __init__(self, routine: Routine, positions: int, entry_bytes: Callable[[Cache], int]) -> None:
        self.positions, self._tokens = positions, routine.tokens
        self.window = max((cache.window for cache in routine.caches), default=0)
        self.sizes = [0, 0]  # of a page of the full caches, and of the sliding ones
        self.offsets: list[int] = []  # of each cache in its page, in bytes
        for cache in routine.caches:
            self.offsets.append(self.sizes[cache.window > 0])
            self.sizes[cache.window > 0] += -(-positions // cache.ratio) * entry_bytes(cache)

    def droppable(self, start: int) -> int:
        """The runs whose sliding pages no step from `start` reads, nor one from up to REWIND positions before."""
        return max(start - REWIND - self.window + 1, 0) // self.positions if self.window else 0

    def earliest(self, dropped: int) -> int:
        """As in SessionMemory, once so many runs are dropped."""
        return dropped and dropped * self.positions + self.window - 1

    def kept(self, length: int) -> int:
        """The most positions that the sliding caches hold, up to this length."""
        return min(length, sliding_positions(self.window, self._tokens, self.positions))

    def cache_bytes(self, length: int) -> int:
        """The most that the pages take, up to this length."""
        lengths = length, self.kept(length)
        return sum(-(-each // self.positions) * size for each, size in zip(lengths, self.sizes, strict=True))

    def for_step(self, pages: Pages[Page], start: int, end: int, allocate: Callable[[int], Page]) -> Pages[Page]:
        """The pages for a step over these positions. They are the same object, if they serve as they are."""
        dropped, missing = max(pages.dropped, self.droppable(start)), -(-end // self.positions) - len(pages.runs)
        if (dropped == pages.dropped and missing <= 0) or not any(self.sizes):
            return pages
        runs = [*pages.runs, *(self._run(allocate) for _ in range(missing))]
        return Pages((*((full, None) for full, _ in runs[:dropped]), *runs[dropped:]), dropped)

    def forked(
        self, pages: Pages[Page], length: int, allocate: Callable[[int], Page], copy: Callable[[Page, Page, int], None]
    ) -> Pages[Page]:
        """Share the full pages, and `copy` those in which `length` ends: to a new one, from the old, so many bytes."""
        if length < self.earliest(pages.dropped):
            raise ValueError(f"the sliding caches no longer hold the window before position {length:,}")
        runs = pages.runs[: length // self.positions]
        if length % self.positions and any(self.sizes):
            last = self._run(allocate)
            for own, theirs, size in zip(last, pages.runs[len(runs)], self.sizes, strict=True):
                if own is not None and theirs is not None:
                    copy(own, theirs, size)
            runs += (last,)
        return Pages(runs, pages.dropped)

    def _run(self, allocate: Callable[[int], Page]) -> tuple[Page | None, Page | None]:
        full, sliding = (allocate(size) if size else None for size in self.sizes)
        return full, sliding
