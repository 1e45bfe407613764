"""The memory behind a routine's buffers."""

import errno
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.calls import Buffer, Routine


def pages(size: int) -> NDArray[np.uint8]:
    """`size` zero bytes, aligned to a page, which take memory only once they are written."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(size, np.uint8)
    try:
        # Private, so that a forked child works on its own copy.
        mapping = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise MemoryError(f"the system has no room for {size:,} more bytes") from None
        raise
    return np.frombuffer(mapping, np.uint8, size)


class Slots:
    """Every slot of a routine, as [tokens, width]."""

    def __init__(self, routine: Routine) -> None:
        self._arrays = [
            pages(4 * routine.tokens * width).view(np.float32).reshape(routine.tokens, width)
            for width in routine.widths
        ]

    def __getitem__(self, buffer: Buffer) -> NDArray[Any]:
        array = self._arrays[buffer.slot]
        return array.view(np.int32) if buffer.integer else array

    def clear(self) -> None:
        self._arrays = []
