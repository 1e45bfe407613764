"""Turns a routine's calls into the structs of csrc/calls.h."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine import calls
from enginecheck.engine.backends.native import words
from enginecheck.engine.backends.native.library import Library
from enginecheck.engine.backends.native.matrices import LIMBS, NativeMatrix
from enginecheck.engine.backends.native.memory import NativeLayout
from enginecheck.engine.backends.slots import Slots
from enginecheck.loader.stored import Stored

Converted = Callable[[Stored], NativeMatrix | None]


class Recorder:
    """Keeps alive everything that its records point to.

    With `fast`, inputs to integer codes are rounded to bytes once. With `pairs`, those to BF16 are rounded to BF16.
    """

    def __init__(
        self, library: Library, slots: Slots, layout: NativeLayout, matrices: Converted, fast: bool, pairs: bool
    ) -> None:
        self._library, self._slots, self._layout = library, slots, layout
        self._matrices, self._fast, self._pairs = matrices, fast, pairs
        self._kept: list[NDArray[Any]] = []
        self._buffers: dict[int, int] = {}

    def instruction(self, call: calls.Call) -> tuple[int, int]:
        """The kernel's number and the address of the call's struct."""
        name = type(call).__name__
        kernel = self._library.kernels.get(name)
        if kernel is None or kernel.fields.keys() != vars(call).keys():
            raise RuntimeError(f"the native library has no kernel for this version's {name}: build it again")
        values = [(words.double if double else self._word)(getattr(call, key)) for key, double in kernel.fields.items()]
        if isinstance(call, calls.Lookup):  # it reads single values, and so no pairs
            values[list(kernel.fields).index("table")] = self._matrix(call.table, pairs=False)
        return kernel.number, self._struct(*values)

    def _keep(self, array: NDArray[Any]) -> int:
        self._kept.append(array)
        return words.address(array)

    def _struct(self, *values: int) -> int:
        return self._keep(words.record(*values))

    def _word(self, value: Any) -> int:
        match value:
            case None:
                return 0
            case calls.Buffer():
                if value.slot not in self._buffers:
                    self._buffers[value.slot] = self._struct(self._keep(self._slots[value]), value.width)
                return self._buffers[value.slot]
            case int() | np.integer() | np.bool_():
                return min(int(value), 1 << 62)  # a window may be of any length
            case str():
                return self._keep(np.frombuffer(value.encode() + b"\0", np.uint8))
            case np.ndarray():
                return self._keep(np.require(value, np.int32 if value.dtype.kind in "iu" else np.float32, ["C", "A"]))
            case tuple():
                return self._struct(len(value), *map(self._word, value))
            case calls.Product(out, matrix, bias):
                return self._struct(self._word(out), self._word(matrix), self._word(bias))
            case calls.Cache(index, heads, key_size, value_size, ratio=ratio, window=window):
                return self._struct(self._layout.caches[index], heads, key_size, value_size, ratio, int(window > 0))
            case calls.State(index, size):
                return self._struct(self._layout.states[index], size)
        return self._matrix(value, self._pairs)

    def _matrix(self, stored: Stored, pairs: bool) -> int:
        matrix = self._matrices(stored)
        assert matrix
        number = self._library.formats["BF16_PAIRS" if pairs and matrix.format == "BF16" else matrix.format]
        scaling = 0
        if matrix.scaling:
            scales, offsets, relative, overall = matrix.scaling
            fields = (field for plane in (scales, offsets) for field in (self._keep(plane.data), *plane[1:]))
            scaling = self._struct(*fields, relative, words.double(overall))
        table, order = (0 if each is None else self._keep(each) for each in (matrix.table, matrix.order))
        shape = stored.rows, stored.columns, matrix.raw.shape[1]
        limbs = LIMBS if matrix.in_limbs and not self._fast else 1
        return self._struct(self._keep(matrix.raw), number, *shape, scaling, table, order, limbs)
