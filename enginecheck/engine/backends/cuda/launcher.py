"""What the functions that launch a call's kernels work with."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.cuda.device import Device
from enginecheck.engine.backends.cuda.placement import Placement
from enginecheck.engine.backends.cuda.sessions import CudaLayout
from enginecheck.engine.backends.cuda.source import GENERAL, WARP
from enginecheck.engine.backends.cuda.workspace import Mirrors, Workspace
from enginecheck.engine.calls import Buffer

THREADS = 256


def ceil(count: int, size: int) -> int:
    return -(-count // size)


def threads_for(count: int, most: int = THREADS) -> int:
    """Whole warps for so many pieces of work."""
    return min(ceil(count, WARP) * WARP, most)


@dataclass
class Launcher:
    device: Device
    placement: Placement
    workspace: Workspace
    mirrors: Mirrors
    layout: CudaLayout
    orders: NDArray[np.int64]  # pinned, for the order of a bank's picks
    tensor_cores: bool  # cuBLAS may round its factors

    def launch(self, name: str, grid: tuple[int, ...], threads: int, *values: Any, floats: int = 0) -> None:
        """Queue a kernel of the general module. Buffers, constants and None stand for their addresses."""
        self.device.launch(GENERAL, name, grid, threads, *map(self._value, values), floats=floats)

    def across(self, name: str, rows: int, width: int, *values: Any) -> None:
        """Queue a kernel with `width` threads for each row."""
        threads = threads_for(width)
        self.launch(name, (rows, ceil(width, threads)), threads, *values)

    def _value(self, value: Any) -> Any:
        if value is None or isinstance(value, Buffer):
            return self.workspace[value]
        return self.placement[value] if isinstance(value, np.ndarray) else value
