"""C structs whose fields are all eight bytes, as arrays."""

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

Record = NDArray[np.int64]


def record(*fields: int) -> Record:
    return np.array(fields, np.int64)


def address(array: NDArray[Any]) -> int:
    """Every pointer that the library gets comes from here. The caller keeps the array alive."""
    return int(array.ctypes.data)


def double(value: float) -> int:
    return int.from_bytes(struct.pack("<d", value), "little", signed=True)
