"""What the NumPy kernels work on: a session's memory, and one step's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import Keep, Segment
from enginecheck.engine.backends.slots import Slots, pages
from enginecheck.engine.calls import Buffer, Floats, Routine, State


class NumpyMemory:
    """A session's caches, each [heads, capacity, size], and its states."""

    def __init__(self, routine: Routine) -> None:
        self.keys = [np.empty((cache.heads, 0, cache.key_size), np.float32) for cache in routine.caches]
        self.values = [np.empty((cache.heads, 0, cache.value_size), np.float32) for cache in routine.caches]
        self.states = [np.zeros(state.size, np.float32) for state in routine.states]
        self.length = 0
        self._cross = [cache.cross for cache in routine.caches]
        self._ratios = [cache.ratio for cache in routine.caches]

    def blocks(self) -> dict[int, int]:
        arrays = zip((*self.keys, *self.values), self._ratios * 2, strict=True)
        filled = [each[:, : self.length // ratio] for each, ratio in arrays]
        return {id(self): sum(each.nbytes for each in (*filled, *self.states))}

    def copy_from(self, other: "NumpyMemory", length: int) -> None:
        self.reserve(0, length)
        for own, theirs in zip((*self.keys, *self.values), (*other.keys, *other.values), strict=True):
            rows = min(length, own.shape[1], theirs.shape[1])
            own[:, :rows] = theirs[:, :rows]
        self.states, self.length = [state.copy() for state in other.states], length

    def reserve(self, filled: int, length: int) -> None:
        """Make room for `length` positions, and keep the first `filled`."""
        for arrays in (self.keys, self.values):
            for index, old in enumerate(arrays):
                heads, capacity, size = old.shape
                if capacity < (entries := length // self._ratios[index]):
                    capacity = max(entries, capacity * 3 // 2, 64)
                    new = pages(4 * heads * capacity * size).view(np.float32).reshape(heads, capacity, size)
                    kept = old.shape[1] if self._cross[index] else filled // self._ratios[index]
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
