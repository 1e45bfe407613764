"""The part of CuPy that the backend uses, over the emulator. It is at least as strict as CuPy and CUDA are:

- Queued work runs only when the host waits for it, so that an early read or write of pinned memory gives wrong values.
- While a stream captures, nothing waits, allocates, loads code or calls cuBLAS.
- Kernel arguments are NumPy scalars or arrays of one element, with the sizes of the kernel's parameters.
- Grids, blocks and shared memory stay within the device's limits, and work goes to the backend's own stream.
- Copies lie inside live device or pinned memory, both when they are queued and when they run.
- New memory holds NaN, and a write just past its end is found.
"""

import ctypes
import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from functools import partial
from operator import index
from types import ModuleType, SimpleNamespace

import numpy as np

GUARD = 256
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
R_32F, R_16BF, COMPUTE_32F, COMPUTE_TF32, GEMM_DEFAULT = 0, 14, 68, 77, -1


class CUDARuntimeError(RuntimeError):
    pass


class OutOfMemoryError(MemoryError):
    pass


def require(condition, message):
    if not condition:
        raise CUDARuntimeError(message)


class Space:
    """The live allocations of one kind."""

    def __init__(self):
        self._live = weakref.WeakValueDictionary()

    def allocate(self, size):
        require(index(size) > 0, "an allocation of nothing")
        data = np.full(size + 2 * GUARD, 0xFF, np.uint8)
        start = -data.ctypes.data % GUARD
        data = data[start : start + size + GUARD]
        self._live[data.ctypes.data] = data
        return data

    def used(self):
        return sum(len(data) - GUARD for data in self._live.values())

    def view(self, address, size):
        for start, data in self._live.items():
            if start <= address and address + size <= start + len(data) - GUARD:
                return data[address - start : address - start + size]
        raise CUDARuntimeError(f"{size} bytes at {address:#x} lie in no live allocation of the right kind")

    def require_guards(self):
        require(all(data[-GUARD:].min() == 0xFF for data in self._live.values()), "a write past an allocation")


class Stream:
    def __init__(self, gpu, non_blocking=False):
        self._gpu, self._queue, self._done, self.captured = gpu, deque(), 0, None
        self.ptr = id(self)
        gpu.streams[self.ptr] = self

    def __enter__(self):
        require(self._gpu.thread.devices, "the stream's device is not current")
        self._gpu.thread.streams.append(self)

    def __exit__(self, *_):
        self._gpu.thread.streams.pop()

    def put(self, work):
        (self._queue if self.captured is None else self.captured).append(work)

    def _run_until(self, count):
        self._gpu.outside_capture("waiting")
        with self._gpu.lock:
            try:
                while self._done < count and self._queue:
                    self._done += 1
                    self._queue.popleft()()
            except RuntimeError:
                self._queue.clear()
                raise
            self._gpu.device.require_guards()

    def synchronize(self):
        self._run_until(self._done + len(self._queue))

    def record(self):
        self._gpu.outside_capture("an event for the host")
        count = self._done + len(self._queue)
        return SimpleNamespace(synchronize=lambda: self._run_until(count))

    def begin_capture(self):
        self._gpu.outside_capture("another capture")
        self.captured = []

    def end_capture(self):
        works, self.captured = self.captured, None
        require(works is not None, "the stream is not capturing")
        self._gpu.counts["captures"] += 1

        def launch(stream):
            self._gpu.counts["graphs"] += 1
            for work in works:
                stream.put(work)

        return SimpleNamespace(launch=launch)


class Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [], []


class Gpu:
    """One device. `cupy` stands in for the module, and `counts` says what the host asked of it."""

    def __init__(self, emulator):
        self.emulator, self.devices, self.processors, self.capacity = emulator, 1, 1, 8 << 30
        self.device, self.pinned = Space(), Space()
        self.streams, self.thread, self.lock = weakref.WeakValueDictionary(), Current(), threading.Lock()
        self.counts, self.handles = Counter(), set()
        self.major = 8
        runtime = SimpleNamespace(
            getDeviceCount=self._device_count,
            getDevice=lambda: 0,
            getDeviceProperties=lambda device: {
                "name": b"Emulated GPU",
                "multiProcessorCount": self.processors,
                "major": self.major,
            },
            memGetInfo=lambda: (self.capacity - self.device.used(), self.capacity),
            memcpyAsync=self._copy,
            memsetAsync=self._set,
            memcpyHostToDevice=TO_DEVICE,
            memcpyDeviceToHost=TO_HOST,
            memcpyDeviceToDevice=ON_DEVICE,
            CUDA_R_32F=R_32F,
            CUDA_R_16BF=R_16BF,
        )
        cublas = SimpleNamespace(
            create=self._create,
            destroy=self.handles.remove,
            sgemm=self._sgemm,
            gemmEx=self._gemm,
            CUBLAS_OP_N=0,
            CUBLAS_OP_T=1,
            CUBLAS_COMPUTE_32F=COMPUTE_32F,
            CUBLAS_COMPUTE_32F_FAST_TF32=COMPUTE_TF32,
            CUBLAS_GEMM_DEFAULT=GEMM_DEFAULT,
        )
        self.cupy = ModuleType("cupy")
        self.cupy.__version__, self.cupy.RawModule = "fake", self._module
        self.cupy.cuda = SimpleNamespace(
            runtime=runtime,
            cublas=cublas,
            Device=self._current_device,
            Stream=lambda *, non_blocking: Stream(self, non_blocking),
            MemoryPool=lambda: SimpleNamespace(malloc=self._malloc, free_all_blocks=lambda: None),
            PinnedMemory=self._pin,
            PinnedMemoryPointer=lambda mem, offset: (ctypes.c_char * (len(mem) - GUARD)).from_buffer(mem, offset),
        )

    def outside_capture(self, what):
        require(all(each.captured is None for each in self.thread.streams), f"{what} during stream capture")

    def _stream(self):
        require(self.thread.streams, "work on the null stream, which is not ordered with a non-blocking one")
        return self.thread.streams[-1]

    def _device_count(self):
        require(self.devices, "cudaErrorNoDevice: no CUDA-capable device is detected")
        return self.devices

    @contextmanager
    def _current_device(self, device):
        self.thread.devices.append(device)
        try:
            yield
        finally:
            self.thread.devices.pop()

    def _malloc(self, size):
        self.outside_capture("an allocation")
        self._stream()  # a pool keeps its blocks by stream
        if self.device.used() + size > self.capacity:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
        data = self.device.allocate(size)
        return SimpleNamespace(ptr=data.ctypes.data, mem=data)

    def _pin(self, size):
        self.outside_capture("an allocation")
        return self.pinned.allocate(size)

    def _copy(self, dst, src, size, kind, stream):
        to, source = (self.pinned if kind == side else self.device for side in (TO_HOST, TO_DEVICE))
        self.counts["copies"] += 1
        self.counts["bytes to the device"] += size * (kind == TO_DEVICE)
        to.view(dst, size), source.view(src, size)
        self.streams[stream].put(lambda: np.copyto(to.view(dst, size), source.view(src, size)))

    def _set(self, ptr, value, size, stream):
        self.streams[stream].put(lambda: self.device.view(ptr, size).fill(value))

    def _module(self, *, code, options):
        self.outside_capture("loading code")
        require(type(options) is tuple, "options must be a tuple")
        kernels = self.emulator.compile(code)
        return SimpleNamespace(get_function=lambda name: partial(self._launch, kernels[name]))

    def _launch(self, kernel, grid, block, args, *, shared_mem=0):
        require(type(grid) is type(block) is type(args) is tuple, "grid, block and args must be tuples")
        limits = zip(grid, ((1 << 31) - 1, 65535, 65535), strict=False)
        require(len(grid) <= 3 and all(1 <= index(size) <= most for size, most in limits), f"a grid of {grid}")
        require(len(block) == 1 and block[0] in range(32, 1025, 32), f"a block of {block}")
        require(0 <= index(shared_mem) <= 48 << 10, "more shared memory than a kernel gets without asking")
        # CuPy would pass Python's int as int64 and its float as float64, whatever the parameter is.
        require(all(isinstance(each, np.generic | np.ndarray) and each.size == 1 for each in args), "untyped argument")
        self.counts["launches"] += 1
        self.counts[kernel.name] += 1
        self._stream().put(kernel.bind(grid, block[0], args, shared_mem))

    def _create(self):
        self.outside_capture("a cuBLAS handle")
        self.counts["handles"] += 1
        self.handles.add(handle := max(self.handles, default=0) + 1)
        return handle

    def _sgemm(self, handle, transa, transb, m, n, k, alpha, A, lda, B, ldb, beta, C, ldc):
        operands = (alpha, A, R_32F, lda, B, R_32F, ldb, beta, C, R_32F, ldc)
        self._gemm(handle, transa, transb, m, n, k, *operands, COMPUTE_32F, GEMM_DEFAULT)

    def _gemm(
        self,
        handle,
        transa,
        transb,
        m,
        n,
        k,
        alpha,
        A,
        Atype,
        lda,
        B,
        Btype,
        ldb,
        beta,
        C,
        Ctype,
        ldc,
        computeType,
        algo,
    ):
        name = {(R_32F, COMPUTE_32F): "sgemm", (R_32F, COMPUTE_TF32): "TF32", (R_16BF, COMPUTE_32F): "BF16"}[
            Atype, computeType
        ]
        require((Btype, Ctype, algo) == (Atype, R_32F, GEMM_DEFAULT), "CUBLAS_STATUS_NOT_SUPPORTED")
        require(name == "sgemm" or self.major >= 8, "CUBLAS_STATUS_ARCH_MISMATCH")
        if self._stream().captured is not None:
            raise NotImplementedError("calling cuBLAS API during stream capture is currently unsupported")
        require(handle in self.handles, "CUBLAS_STATUS_NOT_INITIALIZED")
        alpha, beta = (ctypes.c_float.from_address(each).value for each in (alpha, beta))  # pointers to the host
        self.counts[name] += 1

        def matrix(address, rows, columns, leading, size=4):
            require(leading >= rows and address % size == 0, "CUBLAS_STATUS_INVALID_VALUE")
            values = self.device.view(address, size * (leading * (columns - 1) + rows)).view(f"u{size}")
            return np.lib.stride_tricks.as_strided(values, (rows, columns), (size, size * leading))

        def factor(address, rows, columns, leading, transposed):
            if transposed:
                return factor(address, columns, rows, leading, False).T
            if name == "BF16":
                return (matrix(address, rows, columns, leading, 2).astype("u4") << 16).view("f4")
            bits = matrix(address, rows, columns, leading)
            return (bits + 0x1000 & 0xFFFFE000 if name == "TF32" else bits).view("f4")

        def run():
            out = matrix(C, m, n, ldc).view("f4")
            with np.errstate(all="ignore"):
                out[:] = alpha * factor(A, m, k, lda, transa) @ factor(B, k, n, ldb, transb) + (beta and beta * out)

        self._stream().put(run)
