"""The memory that kernel calls work on: a step's buffers, and a session's caches and states."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]  # constants are C-contiguous
Indices = NDArray[np.int32]


@dataclass(frozen=True)
class Buffer:
    """[tokens, width], contiguous, float32 or int32. Buffers with the same `slot` share memory and have one width."""

    slot: int
    width: int
    integer: bool = False


@dataclass(frozen=True)
class Cache:
    """A session's keys and values for one layer. `index` is its place in Routine.caches.

    A `cross` one holds an encoder's rows, however many tokens the session has. Another routine with the same caches
    fills it.

    It has one entry for each `ratio` positions. Entry i is written by position (i + 1) * ratio - 1, and lies in that
    position's page.

    If it has a `window`, no query reads further back than so many positions, its own included, and older ones may go.
    """

    index: int
    heads: int
    key_size: int
    value_size: int
    cross: bool = False
    ratio: int = 1
    window: int = 0


@dataclass(frozen=True)
class State:
    """`size` floats that a session carries along, zero at first. `index` is its place in Routine.states."""

    index: int
    size: int
