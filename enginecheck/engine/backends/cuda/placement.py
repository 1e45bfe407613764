"""Where a routine's weights and constants lie on the device, and how they get there."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine import calls
from enginecheck.engine.backends.cuda.device import Allocation, Device
from enginecheck.engine.backends.cuda.formats import device_bytes, module_of, row_bytes
from enginecheck.engine.backends.readers import weights
from enginecheck.loader.stored import Stored

ALIGNMENT = 256
OVERREAD = 4  # a kernel may read this many bytes past a matrix
STAGE_BYTES = 32 << 20
BAND_VALUES = 1 << 22


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def on_device(call: calls.Call) -> bool:
    """Whether kernels read all of the call's weights."""
    return all(map(module_of, weights(call)))


def parts(record: Any, kind: type) -> Iterator[Any]:
    """The buffers or the constants of a call."""
    if isinstance(record, kind):
        yield record
    elif isinstance(record, tuple):
        for each in record:
            yield from parts(each, kind)
    elif isinstance(record, calls.Call | calls.Product):
        for field in fields(record):
            yield from parts(getattr(record, field.name), kind)


class Placement:
    """One block for all that the calls read and no step changes. Its size is known before anything is copied."""

    def __init__(self, sequence: list[calls.Call]) -> None:
        self.size = 0
        self._block = Allocation(0, None)
        self._offsets: dict[object, int] = {}
        self._items: list[tuple[int, Any]] = []  # by offset: a matrix, a constant, or (a bank, one of its modules)
        for call in sequence:
            for matrix in weights(call):
                self._add(id(matrix), matrix, matrix.rows * row_bytes(matrix) + OVERREAD)
            for constant in parts(call, np.ndarray):
                self._add(id(constant), constant, 4 * constant.size)
            if isinstance(call, calls.BankMatMul):
                for module in dict.fromkeys(map(module_of, call.bank)):
                    self._add((id(call.bank), module), (call.bank, module), 8 * len(call.bank))

    def _add(self, key: object, item: object, size: int) -> None:
        if key not in self._offsets:
            self._offsets[key] = self.size
            self._items.append((self.size, item))
            self.size += aligned(size)

    @property
    def owner(self) -> object:
        return self._block.owner

    def __contains__(self, item: object) -> bool:
        return id(item) in self._offsets

    def __getitem__(self, item: Stored | NDArray[Any] | None) -> int:
        """The address of a matrix or a constant, and 0 for None."""
        return 0 if item is None else self._block.address + self._offsets[id(item)]

    def members(self, bank: tuple[Stored, ...], module: str) -> int:
        """The address of a table of the bank's addresses, with 0 for the matrices that another module reads."""
        return self._block.address + self._offsets[id(bank), module]

    def upload(self, device: Device) -> None:
        """Fill one pinned buffer from the files while the other is on its way to the device."""
        self._block = device.allocate(self.size)
        size = min(STAGE_BYTES, self.size)
        stages = [device.pinned(size), device.pinned(size)]
        arrivals: list[Callable[[], None]] = []
        pieces = self._pieces()
        piece = next(pieces, None)
        try:
            for index, start in enumerate(range(0, self.size, STAGE_BYTES)):
                if index >= len(stages):
                    arrivals[index - len(stages)]()
                stage = stages[index % len(stages)][: self.size - start]
                while piece and piece[0] < start + len(stage):
                    offset, data = piece
                    count = min(len(data), start + len(stage) - offset)
                    stage[offset - start : offset - start + count] = data[:count]
                    piece = (offset + count, data[count:]) if count < len(data) else next(pieces, None)
                device.upload(self._block.address + start, stage)
                arrivals.append(device.mark())
        finally:
            device.wait()  # before the pinned buffers go

    def _pieces(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Offsets and bytes, in order. A matrix comes in bands, so that neither a copy nor mapped pages pile up."""
        for offset, item in self._items:
            if isinstance(item, np.ndarray):
                yield offset, _bytes(item, np.int32 if item.dtype.kind in "iu" else np.float32)
            elif isinstance(item, tuple):
                bank, module = item
                yield offset, _bytes([self[each] * (module_of(each) == module) for each in bank], np.int64)
            else:
                stride = max(1, BAND_VALUES // item.columns)
                for first in range(0, item.rows, stride):
                    band = item.narrow(first, min(stride, item.rows - first))
                    yield offset + first * row_bytes(item), _bytes(device_bytes(band), np.uint8)
                    band.release()


def _bytes(values: Any, dtype: type) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8)
