"""What the NumPy kernels work on: a session's memory, and one step's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import Keep, Segment
from enginecheck.engine.backends.paging import Paging
from enginecheck.engine.backends.slots import Slots, pages
from enginecheck.engine.calls import Buffer, Cache, Floats, Routine, State


class NumpyMemory:
    """A session's caches, each [heads, capacity, size], and its states. A sliding cache begins at `first(cache)`."""

    def __init__(self, routine: Routine, paging: Paging) -> None:
        self.keys = [np.empty((cache.heads, 0, cache.key_size), np.float32) for cache in routine.caches]
        self.values = [np.empty((cache.heads, 0, cache.value_size), np.float32) for cache in routine.caches]
        self.states = [np.zeros(state.size, np.float32) for state in routine.states]
        self.length = 0
        self._caches, self._paging, self._dropped = routine.caches, paging, 0

    @property
    def earliest(self) -> int:
        return self._paging.earliest(self._dropped)

    def first(self, cache: Cache) -> int:
        """The position of a cache's first row."""
        return self._dropped * self._paging.positions if cache.window else 0

    def blocks(self) -> dict[int, int]:
        arrays = zip((*self.keys, *self.values), self._caches * 2, strict=True)
        filled = [each[:, : self._rows(cache, self.length)] for each, cache in arrays]
        return {id(self): sum(each.nbytes for each in (*filled, *self.states))}

    def copy_from(self, other: "NumpyMemory", length: int) -> None:
        self._dropped = other._dropped
        self._grow(0, length)
        for own, theirs in zip((*self.keys, *self.values), (*other.keys, *other.values), strict=True):
            rows = min(length, own.shape[1], theirs.shape[1])
            own[:, :rows] = theirs[:, :rows]
        self.states, self.length = [state.copy() for state in other.states], length

    def reserve(self, start: int, end: int) -> None:
        """Make room for a step over these positions."""
        if (dropped := self._paging.droppable(start)) > self._dropped:
            # Views, whose memory goes once they are outgrown.
            gone = [(dropped - self._dropped) * self._paging.positions * (cache.window > 0) for cache in self._caches]
            keys, values = ([x[:, n:] for x, n in zip(each, gone, strict=True)] for each in (self.keys, self.values))
            vars(self).update(keys=keys, values=values, _dropped=dropped)  # no exception can come between the three
        self._grow(start, end)

    def _rows(self, cache: Cache, length: int) -> int:
        return max(length - self.first(cache), 0) // cache.ratio

    def _grow(self, filled: int, length: int) -> None:
        for arrays in (self.keys, self.values):
            for index, (old, cache) in enumerate(zip(arrays, self._caches, strict=True)):
                heads, capacity, size = old.shape
                if capacity < (entries := self._rows(cache, length)):
                    capacity = max(entries, capacity * 3 // 2, 64)
                    if cache.window:
                        capacity = -(-entries // self._paging.positions) * self._paging.positions
                    new = pages(4 * heads * capacity * size).view(np.float32).reshape(heads, capacity, size)
                    kept = old.shape[1] if cache.cross else self._rows(cache, filled)
                    new[:, :kept] = old[:, :kept]
                    arrays[index] = new


@dataclass
class NumpyStep:
    """`rows` counts the rows in use. `states` collects new states, so that a step that fails changes none."""

    slots: Slots
    segments: Sequence[Segment]
    keep: Keep
    rows: int
    states: dict[NumpyMemory, list[Floats]] = field(default_factory=dict)

    def __getitem__(self, buffer: Buffer) -> NDArray[Any]:
        return self.slots[buffer][: self.rows]

    def split(self, buffer: Buffer, parts: int) -> NDArray[Any]:
        """The buffer as [rows, parts, width / parts]."""
        return self[buffer].reshape(self.rows, parts, buffer.width // parts)

    def update(self, memory: NumpyMemory, state: State, values: Floats) -> None:
        """Note a state's values after this step."""
        self.states.setdefault(memory, list(memory.states))[state.index] = values

    def sessions(self) -> Iterator[tuple[NumpyMemory, int, slice]]:
        """Each segment's memory, first position and rows."""
        row = 0
        for segment in self.segments:
            yield cast(NumpyMemory, segment.memory), segment.start, slice(row, row + segment.count)
            row += segment.count
