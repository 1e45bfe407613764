"""The memory that a step works in: the routine's buffers, their pinned copies on the host, and scratch."""

from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.cuda.device import Allocation, Device
from enginecheck.engine.backends.cuda.placement import aligned
from enginecheck.engine.backends.slots import Slots
from enginecheck.engine.calls import Buffer, Routine

TABLE_WORDS = 8  # for each row at most: a Row, a Segment and the number of a kept row


class StepShape(NamedTuple):
    """All that a step's launches depend on, with the addresses of its tables. The rest they read from those."""

    rows: int
    segments: int
    kept: int
    table: int

    @property
    def segment_table(self) -> int:
        return self.table + 24 * self.rows

    @property
    def kept_table(self) -> int:
        return self.segment_table + 32 * self.segments


class Workspace:
    """One block, whose size is known before it is taken."""

    def __init__(self, routine: Routine, scratch_bytes: int) -> None:
        sizes = [*(4 * routine.tokens * width for width in routine.widths), 8 * TABLE_WORDS * routine.tokens]
        *self._slots, self._table, self._scratch = accumulate(map(aligned, sizes), initial=0)
        self.size = self._scratch + scratch_bytes
        self._block = Allocation(0, None)

    def allocate(self, device: Device) -> None:
        self._block = device.allocate(self.size)

    def __getitem__(self, buffer: Buffer | None) -> int:
        """The address of a buffer, and 0 for None."""
        return 0 if buffer is None else self._block.address + self._slots[buffer.slot]

    @property
    def table(self) -> int:
        return self._block.address + self._table

    @property
    def scratch(self) -> int:
        """Each call may use it as it likes."""
        return self._block.address + self._scratch


class Mirrors(Slots):
    """Pinned host memory for the few slots that the host reads or writes, each made when it is first asked for."""

    def __init__(self, routine: Routine, device: Device) -> None:
        self._tokens, self._device = routine.tokens, device
        self._made: dict[int, NDArray[np.uint8]] = {}

    def __getitem__(self, buffer: Buffer) -> NDArray[Any]:
        if buffer.slot not in self._made:
            with self._device.current():
                self._made[buffer.slot] = self._device.pinned(4 * self._tokens * buffer.width)
            self._made[buffer.slot][:] = 0
        return self._made[buffer.slot].view(np.int32 if buffer.integer else np.float32).reshape(self._tokens, -1)

    def clear(self) -> None:
        self._made = {}
