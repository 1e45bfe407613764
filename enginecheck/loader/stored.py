"""A tensor in its stored format, seen as a matrix whose rows can be decoded a few at a time."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray


class Stored(Protocol):
    """`columns` is the tensor's last axis and `rows` the product of the others."""

    @property
    def format(self) -> str:
        """The name of the format, as in TensorInfo."""

    @property
    def rows(self) -> int:
        """The number of rows."""

    @property
    def columns(self) -> int:
        """The number of values in a row."""

    @property
    def raw(self) -> NDArray[np.uint8] | None:
        """[rows, bytes a row], C-contiguous, in ggml's layout of `format`; None for a scheme of several tensors."""

    def decode(self, rows: slice | NDArray[np.integer]) -> NDArray[np.float32]:
        """The chosen rows as [count, columns]. The result may be a read-only view of the file."""

    def narrow(self, start: int, count: int) -> Self:
        """Some consecutive rows, without a copy."""

    def transposed(self) -> "Stored":
        """A copy with rows and columns swapped, no wider than the original. Only floats and STACKED have one."""

    def release(self) -> None:
        """Give the mapped pages back to the system, after a backend has made its own copy. The tensor stays usable."""
