"""Every call to CuPy. The rest of the backend sees addresses, and work that is queued on one stream."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.cuda.source import OPTIONS, signatures, source

INSTALL = "pip install 'enginecheck[cuda]' (or [cuda13], beside a torch for CUDA 13)"

Kernel = tuple[Any, tuple[Any, ...]]


class Unusable(RuntimeError):
    """There is no CuPy or no device, or the kernels do not work on this one."""


class Allocation(NamedTuple):
    """Device memory, which stays while `owner` does."""

    address: int
    owner: object


class Device:
    """CuPy's current device, with a stream, a memory pool and a cuBLAS handle that nothing else in the process uses.

    Its methods are called inside `current`.
    """

    def __init__(self) -> None:
        try:
            self.cupy: Any = import_module("cupy")
        except ImportError as error:
            raise Unusable(f"the cuda backend needs CuPy: {INSTALL} ({str(error).strip()})") from error
        self._cuda, self._runtime = self.cupy.cuda, self.cupy.cuda.runtime
        try:
            if not self._runtime.getDeviceCount():
                raise RuntimeError("none was found")
            self.number: int = self._runtime.getDevice()
            properties = self._runtime.getDeviceProperties(self.number)
            self._stream = self._cuda.Stream(non_blocking=True)
        except RuntimeError as error:
            raise Unusable(f"the cuda backend needs an NVIDIA GPU, and NVIDIA's driver installed: {error}") from error
        self.name: str = properties["name"].decode(errors="replace")
        self.processors: int = properties["multiProcessorCount"]
        self.has_tensor_cores: bool = properties["major"] >= 8  # for BF16 and TF32
        self._pool = self._cuda.MemoryPool()
        self._modules: dict[str, dict[str, Kernel]] = {}
        self._factors = np.array([1, 0], np.float32)
        self._handle = 0

    @contextmanager
    def current(self) -> Iterator[None]:
        """CuPy's device and stream belong to the calling thread, which gets its own back afterwards."""
        with self._cuda.Device(self.number), self._stream:
            yield

    def free_bytes(self) -> int:
        return int(self._runtime.memGetInfo()[0])

    def allocate(self, size: int) -> Allocation:
        """Raises MemoryError. A block that is dropped goes back to the pool without a call to the driver."""
        pointer = self._pool.malloc(max(size, 1))
        return Allocation(pointer.ptr, pointer)

    def pinned(self, size: int) -> NDArray[np.uint8]:
        """Host memory that the device copies to and from while the host goes on. Raises MemoryError."""
        try:
            memory = self._cuda.PinnedMemory(max(size, 1))
        except RuntimeError as error:  # CuPy has a MemoryError only for the device's own memory
            raise MemoryError(f"{size:,} bytes of host memory cannot be pinned: {error}") from error
        return np.frombuffer(self._cuda.PinnedMemoryPointer(memory, 0), np.uint8, size)

    def upload(self, address: int, pinned: NDArray[Any]) -> None:
        """Queue a copy. The array must stay as it is until the stream has passed this point."""
        self._copy(address, pinned.ctypes.data, pinned.nbytes, self._runtime.memcpyHostToDevice)

    def download(self, pinned: NDArray[Any], address: int) -> None:
        self._copy(pinned.ctypes.data, address, pinned.nbytes, self._runtime.memcpyDeviceToHost)

    def copy(self, to: int, address: int, size: int) -> None:
        self._copy(to, address, size, self._runtime.memcpyDeviceToDevice)

    def _copy(self, to: int, address: int, size: int, kind: int) -> None:
        if size:
            self._runtime.memcpyAsync(to, address, size, kind, self._stream.ptr)

    def zero(self, address: int, size: int) -> None:
        self._runtime.memsetAsync(address, 0, size, self._stream.ptr)

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work that is queued by now."""
        return self._stream.record().synchronize  # type: ignore[no-any-return]

    def wait(self) -> None:
        self._stream.synchronize()

    def load(self, module: str) -> None:
        """Compile a module, or find it in CuPy's cache. This is done beforehand, since a capture must not load code."""
        self._modules[module] = _compiled(self.cupy, self.number, module)

    def launch(
        self, module: str, name: str, grid: tuple[int, ...], threads: int, *values: Any, floats: int = 0
    ) -> None:
        """Queue a kernel with so many `floats` of shared memory."""
        kernel, types = self._modules[module][name]
        arguments = tuple(convert(value) for convert, value in zip(types, values, strict=True))
        kernel(grid, (threads,), arguments, shared_mem=4 * floats)

    def multiply(
        self, out: int, stride: int, x: int, weights: int, tokens: int, rows: int, columns: int, factors: str = "F32"
    ) -> None:
        """out[:, :rows] = x @ weights.T, where a row of `out` is `stride` long. CuPy cannot capture this.

        Sums are float32. The `factors` are stored as "F32" or "BF16", or are float32 that is rounded to "TF32".
        """
        cublas = self._cuda.cublas
        if not self._handle:
            # A new handle is in the default mode, which never rounds to TF32, whatever is done to CuPy's own.
            self._handle = cublas.create()
            weakref.finalize(self, cublas.destroy, self._handle).atexit = False
        one, zero = self._factors.ctypes.data, self._factors.ctypes.data + 4
        # cuBLAS reads by columns, and so sees each matrix transposed.
        shape = (cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N, rows, tokens, columns)
        if factors == "F32":
            cublas.sgemm(self._handle, *shape, one, weights, columns, x, columns, zero, out, stride)
            return
        floats = self._runtime.CUDA_R_32F
        kind = self._runtime.CUDA_R_16BF if factors == "BF16" else floats
        sums = cublas.CUBLAS_COMPUTE_32F if factors == "BF16" else cublas.CUBLAS_COMPUTE_32F_FAST_TF32
        operands = (one, weights, kind, columns, x, kind, columns, zero, out, floats, stride)
        cublas.gemmEx(self._handle, *shape, *operands, sums, cublas.CUBLAS_GEMM_DEFAULT)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues, as one graph, what `work` would. `work` neither waits nor allocates."""
        try:
            self._stream.begin_capture()
            work()
            graph = self._stream.end_capture()
        except BaseException:
            with suppress(RuntimeError):  # ending a spoilt capture raises too, and would hide the cause
                self._stream.end_capture()
            raise
        return partial(graph.launch, self._stream)

    def release(self) -> None:
        """Give the blocks that were dropped back to the driver."""
        self._pool.free_all_blocks()


@cache
def _compiled(cupy: Any, _device: int, module: str) -> dict[str, Kernel]:
    text = source(module)
    compiled = cupy.RawModule(code=text, options=OPTIONS)
    return {name: (compiled.get_function(name), types) for name, types in signatures(text).items()}
