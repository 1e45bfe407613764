"""MXFP4 as gpt_oss stores it in safetensors: blocks of 32 E2M1 values in one tensor, their exponents in another."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import ClassVar, NoReturn

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.blocks import Blocks, Rows, release, require_rows

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
_PAIRS = np.stack([np.tile(E2M1, 16), E2M1.repeat(16)], axis=1)  # the two values of each byte
_BYTES_AT_ONCE = 1 << 18


@dataclass(frozen=True, eq=False)
class Mxfp4:
    """A `Stored` over `values` [rows, blocks, 16], with two neighbours in a byte, and `exponents` [rows, blocks]."""

    values: NDArray[np.uint8]
    exponents: NDArray[np.uint8]
    format: ClassVar[str] = "MXFP4"

    @classmethod
    def of(cls, parts: Mapping[str, Blocks], shape: tuple[int, ...]) -> "Mxfp4":
        """`shape` is that of the bank in floats: [experts, outputs, inputs]."""
        rows, blocks = prod(shape[:-1]), shape[-1] // 32
        return cls(parts["values"].raw.reshape(rows, blocks, 16), parts["scales"].raw.reshape(rows, blocks))

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.values)

    @property
    def columns(self) -> int:
        """The number of values in a row."""
        return int(self.values.shape[1]) * 32

    @cached_property
    def raw(self) -> NDArray[np.uint8]:
        """A copy of these rows in ggml's layout: the exponent, then 16 bytes that hold values i and i + 16."""
        rows, blocks = self.exponents.shape
        packed = np.empty((rows, blocks, 17), np.uint8)
        packed[:, :, 0] = self.exponents
        step = max(1, _BYTES_AT_ONCE // (blocks * 16))
        for start in range(0, rows, step):
            values = self.values[start : start + step]
            first, second = (np.ascontiguousarray(half) for half in (values[:, :, :8], values[:, :, 8:]))
            even, odd = first & 0x0F | second << 4, first >> 4 | second & 0xF0
            packed[start : start + step, :, 1:] = (np.left_shift(odd, 8, dtype=np.uint16) | even).view(np.uint8)
        self.release()
        return packed.reshape(rows, blocks * 17)

    def decode(self, rows: Rows) -> NDArray[np.float32]:
        """The chosen rows as [count, columns]."""
        exponents = self.exponents[rows]
        values = _PAIRS.take(self.values[rows], axis=0).reshape(*exponents.shape, 32)
        with np.errstate(all="ignore"):
            values *= np.ldexp(np.float32(1), exponents.astype(np.int32) - 127)[:, :, None]
        return values.reshape(len(values), self.columns)

    def narrow(self, start: int, count: int) -> "Mxfp4":
        """Some consecutive rows, without a copy."""
        require_rows(self.rows, start, count)
        return Mxfp4(self.values[start : start + count], self.exponents[start : start + count])

    def transposed(self) -> NoReturn:
        """There is none."""
        raise ValueError("a matrix in MXFP4 cannot be transposed")

    def release(self) -> None:
        """Give the mapped pages back to the system."""
        release(self.values)
        release(self.exponents)
