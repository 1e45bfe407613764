"""A session's caches and states on the device."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import crossed
from enginecheck.engine.backends.cuda.device import Allocation, Device
from enginecheck.engine.backends.cuda.source import PAGE
from enginecheck.engine.calls import Cache, Routine


def padded(cache: Cache) -> int:
    """The floats that one head takes for one position."""
    return sum(-(-size // 4) * 4 for size in (cache.key_size, cache.value_size))


class CudaLayout:
    """Where each cache starts in a page, and each state in a session's states, in floats."""

    def __init__(self, routine: Routine) -> None:
        sizes = (-(-PAGE // cache.ratio) * cache.heads * padded(cache) for cache in routine.caches)
        *self.caches, page = accumulate(sizes, initial=0)
        *self.states, states = accumulate((state.size for state in routine.states), initial=0)
        self.page_bytes, self.state_bytes = 4 * page, 4 * states
        self.crossed = crossed(routine)

    def memory_bytes(self, length: int) -> int:
        return -(-length // PAGE) * self.page_bytes + 2 * self.state_bytes


class CudaMemory:
    """Takes nothing before its first step. A page holds PAGE positions of every cache, so growing copies no cache."""

    def __init__(self, layout: CudaLayout) -> None:
        self.layout = layout
        # A step reads `states` and writes `next_states`. They are swapped once it is over.
        self.states = self.next_states = self.table = Allocation(0, None)
        self.length = 0
        self._pages: list[Allocation] = []

    def blocks(self) -> dict[int, int]:
        states = {id(self): 2 * self.layout.state_bytes if self.states.address else 0}
        return states | {id(page): self.layout.page_bytes for page in self._pages}

    def copy_from(self, other: "CudaMemory", length: int, device: Device, pinned: NDArray[np.int64]) -> None:
        """Share the other's full pages, and copy the one in which `length` ends. The next page writes the table."""
        full = length // PAGE
        self._pages = other._pages[:full]
        self.reserve(device, length, pinned)
        for own, theirs in zip(self._pages[full:], other._pages[full:], strict=False):
            device.copy(own.address, theirs.address, self.layout.page_bytes)
        if other.states.address:
            device.copy(self.states.address, other.states.address, self.layout.state_bytes)
        device.wait()
        self.length = length

    def reserve(self, device: Device, length: int, pinned: NDArray[np.int64]) -> None:
        """Make room for `length` positions, or raise MemoryError and lose nothing. `pinned` is free to use."""
        if self.layout.state_bytes and not self.states.address:
            states, self.next_states = (device.allocate(self.layout.state_bytes) for _ in range(2))
            device.zero(states.address, self.layout.state_bytes)
            self.states = states
        missing = -(-length // PAGE) - len(self._pages)
        if missing <= 0 or not self.layout.page_bytes:
            return
        pages = self._pages + [device.allocate(self.layout.page_bytes) for _ in range(missing)]
        table = device.allocate(8 * len(pages))
        for first in range(0, len(pages), len(pinned)):
            addresses = [page.address for page in pages[first : first + len(pinned)]]
            pinned[: len(addresses)] = addresses
            device.upload(table.address + 8 * first, pinned[: len(addresses)])
            device.wait()
        self.table, self._pages = table, pages
