"""Tests each module of kernels against the NumPy backend, once in a process, before a model runs on it."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, get_args

import numpy as np

from enginecheck.engine import calls, sparse_calls
from enginecheck.engine.backends.base import Segment
from enginecheck.engine.backends.cuda.backend import CudaBackend, outputs
from enginecheck.engine.backends.cuda.device import INSTALL, Device, Unusable
from enginecheck.engine.backends.cuda.formats import DEVICE_FORMATS, JOINED_BITS, DeviceFormat
from enginecheck.engine.backends.cuda.products import FEW
from enginecheck.engine.backends.cuda.source import GENERAL, PAGE
from enginecheck.engine.backends.numpy.backend import NumpyBackend
from enginecheck.engine.calls import Buffer, Cache, Call, Floats, Routine, State
from enginecheck.loader.formats.blocks import Blocks, decode
from enginecheck.loader.formats.layout import Layout
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.types import FLOATS, FP8_TYPES, GGML_BY_NAME
from enginecheck.loader.stored import Stored

TOLERANCES = {"exact": 2e-5, "fast": 1e-2}  # TF32 errs by 4e-4, and BF16 by 2e-3

# (session, position, tokens) for each segment of each step: a prefill, a graph, and that graph with other contents.
STEPS = ([(0, 0, FEW + 1)], [(1, 0, 2), (0, FEW + 1, 1)], [(0, FEW + 2, 1)], [(1, 2, 1)])

_passed: set[tuple[Any, int, str, str]] = set()


def tested_backend(routine: Routine) -> CudaBackend:
    """A backend with its weights on the device. Raises Unusable, or Refused if the device is too small."""
    device = Device()
    backend = CudaBackend(routine, device)
    for module, precision in product(backend.modules, dict.fromkeys(("exact", routine.precision))):
        if (key := (device.cupy, device.number, module, precision)) not in _passed:
            try:
                fault = _fault(module, device, precision)
            except MemoryError:
                raise
            except Exception as error:  # CuPy's errors have no common base, and it finds NVRTC and cuBLAS only now
                hint = f"It needs NVRTC and cuBLAS, which come with {INSTALL}"
                raise Unusable(f"the cuda backend does not run on {device.name}: {error}\n{hint}") from error
            if fault:
                raise Unusable(f"the cuda backend failed its self-test on {device.name}: {fault}")
            _passed.add(key)
    backend.start()
    return backend


class _Sample:
    """A small routine in which each call has buffers of its own."""

    def __init__(self) -> None:
        self.random = np.random.default_rng(0)
        self.widths: list[int] = []
        self.inputs: dict[Buffer, Callable[[int], Any]] = {}
        self.caches: list[Cache] = []
        self.states: list[State] = []

    def floats(self, *shape: int) -> Floats:
        return self.random.uniform(-1, 1, shape).astype(np.float32)

    def out(self, width: int, integer: bool = False) -> Buffer:
        self.widths.append(width)
        return Buffer(len(self.widths) - 1, width, integer)

    def x(self, width: int, scale: float = 1, shift: float = 0) -> Buffer:
        buffer = self.out(width)
        self.inputs[buffer] = lambda rows: self.floats(rows, width) * scale + shift
        return buffer

    def ids(self, width: int, below: int) -> Buffer:
        buffer = self.out(width, integer=True)
        self.inputs[buffer] = lambda rows: self.random.integers(0, below, (rows, width))
        return buffer

    def state(self, size: int) -> State:
        self.states.append(State(len(self.states), size))
        return self.states[-1]

    def attend(self, heads: int, key_size: int, value_size: int, **options: Any) -> Call:
        self.caches.append(Cache(len(self.caches), 2, key_size, value_size, window=options.get("window", 0)))
        q, k, v = self.x(heads * key_size), self.x(2 * key_size), self.x(2 * value_size)
        return calls.Attend(self.out(heads * value_size), q, k, v, self.caches[-1], heads, 0.5, **options)

    def matrix(self, format: DeviceFormat, rows: int, columns: int) -> Stored:
        if format.element not in JOINED_BITS:
            return self.blocks(format.element, rows, columns)
        bits, tiles = JOINED_BITS[format.element], columns // format.block
        codes = self.random.integers(0, 256, (rows, columns * bits // 8), np.uint8)
        parts = {"scales": self.blocks("F32", rows, tiles)}
        if format.element in FP8_TYPES:
            codes[codes & 0x7C == 0x7C] = 1  # not finite, in one type or the other
            layout, parts["values"] = Layout("FP8", (1, format.block)), Blocks(format.element, codes, columns)
        else:
            layout, parts["values"] = Layout("PACKED_INT", (2, format.block), bits, packed=True), Blocks("U8", codes, 0)
            parts["zeros"] = self.blocks("F32", rows, tiles)
        return Scaled.of("a sample", layout, parts, (rows, columns))

    def blocks(self, format: str, rows: int, columns: int) -> Blocks:
        """Random bytes, out of the blocks whose values are moderate."""
        _, block, size = GGML_BY_NAME[format]
        if format in FLOATS:
            values = self.floats(rows, columns)
            stored = values.view("<u2")[:, 1::2].copy() if format == "BF16" else values.astype(f"<f{size}")
            return Blocks(format, stored.view(np.uint8), columns)
        pool = self.random.integers(0, 256, (512, size), np.uint8)
        peaks = np.abs(decode(format, pool, block)).max(1)
        moderate = np.argsort(np.where(peaks > 0.1, peaks, np.inf))[:16]
        return Blocks(format, pool[self.random.choice(moderate, (rows, columns // block))].reshape(rows, -1), columns)


def _general_calls(s: _Sample) -> Iterator[Call]:
    for function in get_args(calls.Activation):
        yield calls.Activate(s.out(9), s.x(9, 4), function, 0.5, 2, s.x(9))
    yield calls.Normalize(s.out(300), s.x(300), 150, 0.1, True, s.floats(300), s.floats(300))
    yield calls.Combine(s.out(12), s.x(12), s.x(12), "add")
    yield calls.Combine(s.out(12), s.x(12), s.x(3), "mul")
    yield calls.Affine(s.out(9), s.x(9), s.floats(9), s.floats(9))
    yield calls.Gather(s.out(4), (s.x(3), s.x(2)), np.array([4, 0, 3, 2], np.int32))
    for adjacent in (False, True):
        yield calls.Rotate(s.out(20), s.x(20), s.x(8), 10, adjacent)
    yield calls.Softmax(s.out(140), s.x(140, 3))
    yield calls.Route(s.out(3, integer=True), s.x(40), s.floats(40), 4, 2, 2)
    yield calls.Pick(s.out(3), s.x(8, 1, 2), s.ids(3, 8), True, 0.1)
    yield calls.SparseMix(s.out(1), s.x(8, 1, 2), s.ids(1, 8), 0.5)
    yield calls.Xielu(s.out(9), s.x(9, 4), 0.8, 0.7, 0.5, -0.1)
    yield calls.RoundInt8(s.out(140), s.x(140, 3))
    yield calls.Mix(s.out(7), s.x(21), s.x(3))
    yield s.attend(2, 40, 6)
    yield s.attend(2, 6, 9, window=40, chunk=100, softcap=2.0, sinks=s.floats(2), slopes=s.floats(2) / 8)
    yield calls.Convolve(s.out(9), s.x(9), s.floats(3, 9), s.floats(9), s.state(18))
    gates = (s.x(2, 0.2, -0.2), s.x(2, 0.4, 0.5))
    yield calls.DeltaRule(s.out(4), s.x(34), s.x(34, 0.2), s.x(4), *gates, 1, s.state(4 * 34))
    yield calls.DeltaRule(s.out(4), s.x(34), s.x(34, 0.2), s.x(4), s.x(68, 0.2, -0.2), gates[1], 1, s.state(4 * 34))
    rates = (s.floats(2, 34) - 1, s.floats(2))
    yield calls.Scan(s.out(2), s.x(2), s.x(2, 0.4, 0.5), s.x(34), s.x(34), *rates, 1, s.state(2 * 34), by_column=True)
    rates = (s.floats(2) - 1, s.floats(2))
    yield calls.Scan(s.out(4), s.x(4), s.x(2, 0.4, 0.5), s.x(34), s.x(34), *rates, 1, s.state(4 * 34))
    yield from _sparse_calls(s)
    yield calls.KeepRows(s.out(5), s.x(5))


def _sparse_calls(s: _Sample) -> Iterator[Call]:
    first = len(s.caches)
    s.caches += (Cache(first + index, 1, 3, 0, ratio=ratio) for index, ratio in enumerate((3, 3, 1)))
    keys, entries, recent = s.caches[first:]
    picks = s.out(2, integer=True)
    yield sparse_calls.Select(picks, s.x(3, 0.5, 1), s.x(1), s.x(3, 0.5, 1), keys)
    yield sparse_calls.SparseAttend(s.out(3), s.x(3), 1, 0.5, s.x(3), entries, picks, 1, s.x(3), recent, 4, s.floats(1))
    yield sparse_calls.Compress(s.out(3), s.x(6), s.x(6), s.floats(4, 6), 4, s.state(18))
    yield sparse_calls.Sinkhorn(s.out(9), s.x(9), 3, 2, 0.1)
    yield sparse_calls.MixStreams(s.out(6), s.x(6), s.x(4), s.x(3), s.x(2))
    yield sparse_calls.LookupIds(s.out(2, integer=True), s.ids(1, 3), np.arange(1, 7, dtype=np.int32).reshape(3, 2))


def _matrix_calls(s: _Sample, module: str) -> Iterator[Call]:
    format = DEVICE_FORMATS[module]
    columns = 43 if format.unit == 1 else 768
    a, b = s.matrix(format, 6, columns), s.matrix(format, 6, columns)
    yield calls.Lookup(s.out(columns), s.ids(1, 6), a)
    yield calls.MatMul(s.x(columns), (calls.Product(s.out(6), a, s.floats(6)), calls.Product(s.out(6), b)))
    yield calls.BankMatMul(s.out(12), s.x(columns), s.ids(2, 2), (a, b), s.floats(2, 6))


def _fault(module: str, device: Device, precision: str) -> str | None:
    """The first call whose result differs from NumPy's."""
    sample = _Sample()
    sequence = tuple(_general_calls(sample) if module == GENERAL else _matrix_calls(sample, module))
    steps = (*STEPS, [(1, 3, PAGE)], [(1, PAGE + 3, 1)]) if module == GENERAL else STEPS  # over the end of a page
    routine = Routine(sequence, tuple(sample.widths), tuple(sample.caches), tuple(sample.states), PAGE, precision)
    ours, reference = CudaBackend(routine, device), NumpyBackend(routine)
    ours.start()
    try:
        sessions = [(backend, [backend.memory(), backend.memory()]) for backend in (ours, reference)]
        for segments in steps:
            rows = sum(count for *_, count in segments)
            for buffer, fill in sample.inputs.items():
                ours.array(buffer)[:rows] = reference.array(buffer)[:rows] = fill(rows)
            for backend, memories in sessions:
                backend.step([Segment(memories[session], *span) for session, *span in segments], "all")
            for call in sequence:
                for out in outputs(call):
                    got, want = ours.array(out)[:rows], reference.array(out)[:rows]
                    error = np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)
                    if not error <= TOLERANCES[precision]:
                        return f"{type(call).__name__} ({module}, {rows} rows) differs from NumPy by {error:.1e}"
        return None
    finally:
        ours.close()
