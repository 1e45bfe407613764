"""A session's caches and states, as the C kernels expect them."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import crossed
from enginecheck.engine.backends.native import words
from enginecheck.engine.backends.slots import pages
from enginecheck.engine.calls import Routine
from enginecheck.examine.footprint import PANEL, position_bytes

PAGE = 256  # as in csrc/machine.h


class NativeLayout:
    """Where each cache starts in a page, in bytes, and each state in a session's states, in floats."""

    def __init__(self, routine: Routine, half: bool) -> None:
        self.half, self.crossed = half, crossed(routine)
        sizes = (
            -(-PAGE // c.ratio) * position_bytes([(c.heads, c.key_size, c.value_size)], half) for c in routine.caches
        )
        *self.caches, self.page_bytes = accumulate(sizes, initial=0)
        *self.states, self.state_floats = accumulate((-(-s.size // PANEL) * PANEL for s in routine.states), initial=0)

    def memory_bytes(self, length: int) -> int:
        """A long step works on a second copy of the states."""
        return -(-length // PAGE) * self.page_bytes + 2 * 4 * self.state_floats


class NativeMemory:
    """A page holds PAGE positions of every cache, so that growing copies nothing."""

    def __init__(self, layout: NativeLayout) -> None:
        self.layout = layout
        self.states = pages(4 * layout.state_floats)
        self._pages: list[NDArray[np.uint8]] = []
        self.table = words.record()
        self.length = 0

    def blocks(self) -> dict[int, int]:
        return {id(block): len(block) for block in (self.states, *self._pages)}

    def copy_from(self, other: "NativeMemory", length: int) -> None:
        """Share the other's full pages, and copy the one in which `length` ends."""
        full = length // PAGE
        self._pages, self.table = other._pages[:full], other.table[:full]
        self.reserve(length)
        for own, theirs in zip(self._pages[full:], other._pages[full:], strict=False):
            own[:] = theirs
        self.states[:], self.length = other.states, length

    def copied_states(self) -> NDArray[np.uint8]:
        copy = pages(len(self.states))
        copy[:] = self.states
        return copy

    def reserve(self, length: int) -> None:
        """Make room for `length` positions, or raise MemoryError and change nothing."""
        missing = -(-length // PAGE) - len(self.table)
        if missing > 0 and self.layout.page_bytes:
            new = [pages(self.layout.page_bytes) for _ in range(missing)]
            self._pages[len(self.table) :] = new
            self.table = np.concatenate([self.table, words.record(*map(words.address, new))])
