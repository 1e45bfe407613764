"""Matrices in ggml's layouts: plain floats, or rows of quantised blocks."""

import mmap
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.types import FLOATS, FP8_TYPES, GGML_BLOCKS, GGML_BY_NAME

Rows = slice | NDArray[np.integer]

_NUMPY_TYPES = {"F32": "<f4", "F64": "<f8", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}
_BYTE_FLOATS = (*FP8_TYPES, "F8_E8M0")


@dataclass(frozen=True, eq=False)
class Blocks:
    """A `Stored` over `raw`, which is [rows, bytes a row] and need not be aligned."""

    format: str
    raw: NDArray[np.uint8]
    columns: int

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.raw)

    def decode(self, rows: Rows) -> NDArray[np.float32]:
        """The chosen rows as [count, columns]. For a slice of F32 this may be a view."""
        return decode(self.format, np.ascontiguousarray(self.raw[rows]), self.columns)

    def narrow(self, start: int, count: int) -> "Blocks":
        """Some consecutive rows, without a copy."""
        require_rows(self.rows, start, count)
        return Blocks(self.format, self.raw[start : start + count], self.columns)

    def transposed(self) -> "Blocks":
        """A copy with rows and columns swapped, in the same format."""
        if self.format not in FLOATS:
            raise ValueError(f"a matrix in {self.format} cannot be transposed")
        values = self.raw.view(f"u{GGML_BY_NAME[self.format].size}")
        swapped = np.empty((self.columns, self.rows), values.dtype)
        for start in range(0, self.rows, 64):  # in bands, so that the strided side stays in cache
            swapped[:, start : start + 64] = values[start : start + 64].T
        return Blocks(self.format, swapped.view(np.uint8), self.rows)

    def release(self) -> None:
        """Give the mapped pages back to the system."""
        release(self.raw)


def decode(format: str, raw: NDArray[np.uint8], columns: int) -> NDArray[np.float32]:
    """C-contiguous rows of bytes as [rows, columns]. Values that are not finite pass without a warning."""
    if raw.size == 0:
        return np.zeros((len(raw), columns), np.float32)
    if format == "BF16":
        wide: NDArray[np.uint32] = np.left_shift(raw.view("<u2"), 16, dtype=np.uint32)
        return wide.view(np.float32)
    with np.errstate(all="ignore"):
        if format == "F16":
            return _half_values().take(raw.view("<u2"))
        if format in _NUMPY_TYPES:
            return np.require(raw.view(_NUMPY_TYPES[format]), np.float32, "A")
        if format in _BYTE_FLOATS:
            return byte_values(format).take(raw)
        if format not in GGML_BLOCKS:
            raise ValueError(f"{format} cannot be decoded")
        from gguf import GGMLQuantizationType, dequantize

        return dequantize(raw, GGMLQuantizationType[format])


@cache
def _half_values() -> NDArray[np.float32]:
    """Every float16. Looking one up is quicker than NumPy's conversion."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)


@cache
def byte_values(format: str) -> NDArray[np.float32]:
    """The value of each byte in a float format of eight bits."""
    byte = np.arange(256, dtype=np.uint16)
    if format == "F8_E5M2":  # the upper half of a float16
        return (byte << 8).view(np.float16).astype(np.float32)
    if format == "F8_E8M0":
        return np.where(byte == 255, np.nan, np.exp2(byte - 127.0)).astype(np.float32)
    # E4M3 fits into a float16 whose exponent is biased by 8 more. It has no infinity, and one NaN of each sign.
    values = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(byte & 0x7F == 0x7F, np.float32("nan"), values)


def require_rows(rows: int, start: int, count: int) -> None:
    """Raise unless `count` rows from `start` lie inside `rows`."""
    if not 0 <= start <= start + count <= rows:
        raise ValueError(f"rows {start} to {start + count} lie outside a matrix of {rows} rows")


def release(array: NDArray[Any]) -> None:
    """Drop the whole pages under a contiguous view of a mapped file. The next read maps them again."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # Only a read-only mapping is sure to read the same afterwards.
    if not (isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap.mmap)):
        return
    if not (array.size and array.flags.c_contiguous and hasattr(mmap, "MADV_DONTNEED")):
        return
    start = array.ctypes.data - np.frombuffer(owner.obj, np.uint8).ctypes.data
    first = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (start + array.nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
    if first < end:
        with suppress(OSError):  # locked pages cannot be dropped, and this is only advice
            owner.obj.madvise(mmap.MADV_DONTNEED, first, end - first)
