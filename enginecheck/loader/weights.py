"""A checkpoint's tensors, memory-mapped."""

import ctypes
import mmap
import os
import sys
import threading
import zlib
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.checkpoint import Checkpoint, Digest, Progress, TensorInfo
from enginecheck.loader.containers.gguf_header import read_gguf
from enginecheck.loader.containers.safetensors_header import read_safetensors
from enginecheck.loader.faults import Damaged
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.coded import coded
from enginecheck.loader.formats.layout import Parts
from enginecheck.loader.formats.mxfp4 import Mxfp4
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.stacked import Stacked
from enginecheck.loader.formats.types import STACKED
from enginecheck.loader.sources.folders import HEAD, FileStart, Folder, LocalFolder
from enginecheck.loader.stored import Stored
from enginecheck.refusals import CheckpointError
from enginecheck.refusals.words import shown

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; the mmap module does not export it


class _Mapped(NamedTuple):
    data: NDArray[np.uint8]
    header: dict[str, TensorInfo] | None  # None where it is known to be unchanged, or there was none


class Weights:
    """Tensors by name. Each file is mapped read-only when one of its tensors is first asked for.

    `precision` is that in which an engine is to multiply by them.
    """

    def __init__(self, checkpoint: Checkpoint, progress: Progress | None = None, precision: str = "exact") -> None:
        self.precision = precision
        self._checkpoint = checkpoint
        self._progress = progress
        self._mapped: dict[int, _Mapped] = {}
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> Stored:
        """The tensor as a matrix. A scalar or a vector is one row."""
        info = self._checkpoint.tensors[name]
        if not isinstance(info.parts, Parts):
            return self._blocks(info._replace(name=self._checkpoint.stored_names.get(name, info.name)))
        parts = {role: self._blocks(part) for role, part in info.parts.items()}
        if info.format == "MXFP4":
            return Mxfp4.of(parts, info.shape)
        layout, expert = info.parts.layout, info.parts.expert
        if info.format in STACKED:
            return Stacked.of(layout, parts, info.shape)
        if not (layout.floats or layout.format in ("BNB_4BIT", "BNB_INT8", "MLX")):
            return Scaled.of(info.name, layout, parts, info.shape)
        if expert is None:
            return coded(info.name, layout, parts, info.shape)
        bank = coded(info.name, layout, parts, (info.parts["values"].shape[0], *info.shape))
        return bank.narrow(expert * bank.height, bank.height)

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
        data, header = self._file(info.file)
        end = info.offset + info.nbytes
        if end > len(data) or (header is not None and header.get(info.name) != info._replace(file=0)):
            raise self._changed(info.file, f"no longer holds {shown(info.name)} as it did.")
        rows, columns = prod(info.shape[:-1]), info.shape[-1] if info.shape else 1
        return Blocks(info.format, data[info.offset : end].reshape(rows, info.nbytes // max(rows, 1)), columns)

    def _file(self, file: int) -> _Mapped:
        with self._lock:
            if file not in self._mapped:
                name, folder = self._checkpoint.files[file], self._checkpoint.folder
                path = folder.local_path(name, self._progress)
                try:
                    data = _map(path)
                    doubt = isinstance(folder, Folder) and not _matches(self._checkpoint.digests.get(name), data)
                    header = _header(self._checkpoint.container, path, data) if doubt else None
                except OSError as error:
                    raise CheckpointError(
                        f"{shown(name)} cannot be mapped: {error.strerror or error}", code="source.unreadable"
                    ) from error
                except Damaged as fault:
                    raise self._changed(file, str(fault)) from None
                if header and self._checkpoint.pipeline and (path := name.rpartition("/")[0]):  # a module's
                    header |= {f"{path}/{key}": info._replace(name=f"{path}/{key}") for key, info in header.items()}
                self._mapped[file] = _Mapped(data, header)
            return self._mapped[file]

    def _changed(self, file: int, fault: str) -> CheckpointError:
        return CheckpointError(
            f"{shown(self._checkpoint.files[file])} has changed since it was checked: it {fault}", code="source.changed"
        )


def _matches(digest: Digest | None, data: NDArray[np.uint8]) -> bool:
    if digest is None or digest.file_bytes != len(data):
        return False
    return digest.checksum == zlib.crc32(data[: digest.header_bytes].data)


def _header(container: str, path: str, data: NDArray[np.uint8]) -> dict[str, TensorInfo]:
    """The file's tensors as they are now. It may have been replaced, or downloaded, since its header was checked."""
    directory, name = os.path.split(path)
    folder, head = LocalFolder(directory, name), FileStart(name, data[:HEAD].tobytes(), len(data))
    return read_gguf(folder, head).tensors if container == "gguf" else read_safetensors(folder, head, 0)


def _map(path: str) -> NDArray[np.uint8]:
    with open(path, "rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):  # mmap refuses an empty file
            return np.empty(0, np.uint8)
        return np.frombuffer(_mapping(file.fileno(), size), np.uint8)


def _mapping(descriptor: int, size: int) -> mmap.mmap:
    """A read-only mapping that keeps no descriptor open: a process may have fewer of those than a model has shards."""
    if sys.platform == "win32":
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    if sys.version_info >= (3, 13):
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ, trackfd=False)
    # An older mmap object keeps a duplicate of its descriptor. So it gets a range with no file, and libc maps the
    # file over that range, which the object still unmaps in the end.
    mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    address, libc_mmap = np.frombuffer(mapping, np.uint8).ctypes.data, ctypes.CDLL(None, use_errno=True).mmap
    libc_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc_mmap.restype = ctypes.c_void_p
    if libc_mmap(address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping
