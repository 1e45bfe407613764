"""A checkpoint's tensors, memory-mapped."""

import mmap
import os
import sys
import threading
from math import prod

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.checkpoint import Checkpoint, Progress, TensorInfo
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.stored import Stored
from enginecheck.refusals import CheckpointError


class Weights:
    """Tensors by name. Each file is mapped read-only when one of its tensors is first asked for."""

    def __init__(self, checkpoint: Checkpoint, progress: Progress | None = None) -> None:
        self._checkpoint = checkpoint
        self._progress = progress
        self._mapped: dict[int, NDArray[np.uint8]] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Stored:
        """The tensor as a matrix. A scalar or a vector is one row."""
        info = self._checkpoint.tensors[name]
        return self._blocks(info)

    def __contains__(self, name: object) -> bool:
        return name in self._checkpoint.tensors

    def array(self, name: str) -> NDArray[np.float32]:
        """The whole tensor in its own shape, as a new float32 array. Meant for norms, biases and the like."""
        values = self[name].decode(slice(None)).reshape(self._checkpoint.tensors[name].shape)
        return values if values.flags.writeable else values.copy()

    def fetch(self) -> None:
        """Map every file now, downloading those that are remote."""
        for file in range(len(self._checkpoint.files)):
            self._file(file)

    def close(self) -> None:
        """Let go of the files. Each is unmapped once the last of its tensors is gone, so none is left dangling."""
        with self._lock:
            self._mapped.clear()

    def _blocks(self, info: TensorInfo) -> Blocks:
        rows, columns = prod(info.shape[:-1]), info.shape[-1] if info.shape else 1
        data, end = self._file(info.file), info.offset + info.nbytes
        if end > len(data):
            raise CheckpointError(
                f"{self._checkpoint.files[info.file]} was truncated after its header was read: "
                f"{info.name} ends at byte {end:,}, and the file has {len(data):,}"
            )
        return Blocks(info.format, data[info.offset : end].reshape(rows, info.nbytes // max(rows, 1)), columns)

    def _file(self, file: int) -> NDArray[np.uint8]:
        with self._lock:
            if file not in self._mapped:
                name = self._checkpoint.files[file]
                try:
                    self._mapped[file] = _map(self._checkpoint.folder.local_path(name, self._progress))
                except OSError as error:
                    raise CheckpointError(f"{name} cannot be mapped: {error.strerror or error}") from error
            return self._mapped[file]


def _map(path: str) -> NDArray[np.uint8]:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size == 0:  # mmap refuses an empty file
            return np.empty(0, np.uint8)
        if sys.version_info >= (3, 13) and sys.platform != "win32":
            # Without this, hundreds of shards would hold as many descriptors.
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        else:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(mapping, np.uint8)
