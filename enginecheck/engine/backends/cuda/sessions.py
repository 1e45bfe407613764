"""A session's caches and states on the device."""

from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import crossed
from enginecheck.engine.backends.cuda.device import Allocation, Device
from enginecheck.engine.backends.cuda.source import PAGE, SLIDING
from enginecheck.engine.backends.paging import Pages, Paging
from enginecheck.engine.calls import Attend, Cache, Routine


def padded(cache: Cache) -> int:
    """The values that one head takes for one position."""
    return sum(-(-size // 4) * 4 for size in (cache.key_size, cache.value_size))


class CudaLayout:
    """Each cache's `offset` as the kernels take it, and where each state starts in a session's states, in floats.

    The `halved` caches hold float16: those of dense attention, in fast precision.
    """

    def __init__(self, routine: Routine) -> None:
        fast = routine.precision == "fast" and not crossed(routine)
        self.halved = {call.cache for call in routine.calls if fast and isinstance(call, Attend)}
        self.paging = Paging(
            routine, PAGE, lambda cache: (2 if cache in self.halved else 4) * cache.heads * padded(cache)
        )
        places = zip(self.paging.offsets, routine.caches, strict=True)
        self.caches = [offset // 4 + SLIDING * (cache.window > 0) for offset, cache in places]
        *self.states, states = accumulate((state.size for state in routine.states), initial=0)
        self.state_bytes, self.crossed = 4 * states, crossed(routine)

    def memory_bytes(self, length: int) -> int:
        return self.paging.cache_bytes(length) + 2 * self.state_bytes


class CudaMemory:
    """Takes nothing before its first step. Its caches are in pages of PAGE positions, so growing copies none."""

    def __init__(self, layout: CudaLayout) -> None:
        self.layout = layout
        # A step reads `states` and writes `next_states`. They are swapped once it is over.
        self.states = self.next_states = self.table = Allocation(0, None)
        self.length = 0
        self._pages = Pages[Allocation]()

    @property
    def earliest(self) -> int:
        return self.layout.paging.earliest(self._pages.dropped)

    def blocks(self) -> dict[int, int]:
        states = {id(self): 2 * self.layout.state_bytes if self.states.address else 0}
        return states | {id(page): self.layout.paging.sizes[kind] for page, kind in self._pages.held()}

    def copy_from(self, other: "CudaMemory", length: int, device: Device, pinned: NDArray[np.int64]) -> None:
        def copy(to: Allocation, old: Allocation, size: int) -> None:
            device.copy(to.address, old.address, size)

        self._hold(device, self.layout.paging.forked(other._pages, length, device.allocate, copy), pinned)
        if other.states.address:
            copy(self.states, other.states, self.layout.state_bytes)
        device.wait()
        self.length = length

    def reserve(self, device: Device, start: int, end: int, pinned: NDArray[np.int64]) -> None:
        """Make room for a step over these positions, or raise MemoryError and lose nothing. `pinned` is free to use."""
        self._hold(device, self.layout.paging.for_step(self._pages, start, end, device.allocate), pinned)

    def _hold(self, device: Device, new: Pages[Allocation], pinned: NDArray[np.int64]) -> None:
        if self.layout.state_bytes and not self.states.address:
            states, self.next_states = (device.allocate(self.layout.state_bytes) for _ in range(2))
            device.zero(states.address, self.layout.state_bytes)
            self.states = states
        if new is self._pages or not new.runs:
            return
        addresses = new.table(lambda page: page.address)
        table = device.allocate(8 * len(addresses))
        for first in range(0, len(addresses), len(pinned)):
            some = addresses[first : first + len(pinned)]
            pinned[: len(some)] = some
            device.upload(table.address + 8 * first, pinned[: len(some)])
            device.wait()
        vars(self).update(table=table, _pages=new)  # one call of a C function: no exception can come between the two
