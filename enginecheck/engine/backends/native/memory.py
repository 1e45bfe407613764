"""A session's caches and states, as the C kernels expect them."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import crossed
from enginecheck.engine.backends.native import words
from enginecheck.engine.backends.paging import Pages, Paging
from enginecheck.engine.backends.slots import pages
from enginecheck.engine.calls import Routine
from enginecheck.examine.footprint import PAGE, PANEL, position_bytes


class NativeLayout:
    """Where each cache starts in a page, in bytes, and each state in a session's states, in floats."""

    def __init__(self, routine: Routine, half: bool) -> None:
        self.half, self.crossed = half, crossed(routine)
        self.paging = Paging(routine, PAGE, lambda c: position_bytes([(c.heads, c.key_size, c.value_size)], half))
        self.caches, self.page_bytes = self.paging.offsets, sum(self.paging.sizes)
        *self.states, self.state_floats = accumulate((-(-s.size // PANEL) * PANEL for s in routine.states), initial=0)

    def memory_bytes(self, length: int) -> int:
        """A long step works on a second copy of the states."""
        return self.paging.cache_bytes(length) + 2 * 4 * self.state_floats


class NativeMemory:
    """Its caches are in pages of PAGE positions, so that growing copies nothing."""

    def __init__(self, layout: NativeLayout) -> None:
        self.layout = layout
        self.states = pages(4 * layout.state_floats)
        self._pages = Pages[NDArray[np.uint8]]()
        self.table = words.record()
        self.length = 0

    @property
    def earliest(self) -> int:
        return self.layout.paging.earliest(self._pages.dropped)

    def blocks(self) -> dict[int, int]:
        return {id(block): len(block) for block in (self.states, *(page for page, _ in self._pages.held()))}

    def copy_from(self, other: "NativeMemory", length: int) -> None:
        self._hold(self.layout.paging.forked(other._pages, length, pages, lambda to, old, _: np.copyto(to, old)))
        self.states[:], self.length = other.states, length

    def copied_states(self) -> NDArray[np.uint8]:
        copy = pages(len(self.states))
        copy[:] = self.states
        return copy

    def reserve(self, start: int, end: int) -> None:
        """Make room for a step over these positions, or raise MemoryError and change nothing."""
        self._hold(self.layout.paging.for_step(self._pages, start, end, pages))

    def _hold(self, new: Pages[NDArray[np.uint8]]) -> None:
        if new is not self._pages:  # in one call of a C function, so that no exception can come between the two
            vars(self).update(_pages=new, table=words.record(*new.table(words.address)))
