"""Turns a routine's calls into the structs of csrc/calls.h."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine import calls
from enginecheck.engine.backends.native import words
from enginecheck.engine.backends.native.library import Library
from enginecheck.engine.backends.native.memory import NativeLayout
from enginecheck.engine.backends.slots import Slots
from enginecheck.loader.stored import Stored


def readable(matrix: Stored, library: Library) -> bool:
    return matrix.format in library.formats and matrix.raw is not None


class Recorder:
    """Keeps alive everything that its records point to."""

    def __init__(self, library: Library, slots: Slots, layout: NativeLayout) -> None:
        self._library, self._slots, self._layout = library, slots, layout
        self._kept: list[NDArray[Any]] = []
        self._buffers: dict[int, int] = {}

    def instruction(self, call: calls.Call) -> tuple[int, int]:
        """The kernel's number and the address of the call's struct."""
        name = type(call).__name__
        kernel = self._library.kernels.get(name)
        if kernel is None or kernel.fields.keys() != vars(call).keys():
            raise RuntimeError(f"the native library has no kernel for this version's {name}: build it again")
        values = [(words.double if double else self._word)(getattr(call, key)) for key, double in kernel.fields.items()]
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
        raw = np.ascontiguousarray(value.raw)
        number = self._library.formats[value.format]
        return self._struct(self._keep(raw), number, value.rows, value.columns, raw.shape[1])
