"""Runs a routine on the device. A decode step is captured once, and then replays as a graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine import calls
from enginecheck.engine.backends.base import Keep, Segment, SessionMemory, assignment, commit, fits
from enginecheck.engine.backends.cuda import launches, products
from enginecheck.engine.backends.cuda.device import Device
from enginecheck.engine.backends.cuda.formats import module_of
from enginecheck.engine.backends.cuda.launcher import Launcher
from enginecheck.engine.backends.cuda.placement import Placement, on_device, parts
from enginecheck.engine.backends.cuda.sessions import CudaLayout, CudaMemory
from enginecheck.engine.backends.cuda.source import GENERAL
from enginecheck.engine.backends.cuda.workspace import TABLE_WORDS, Mirrors, StepShape, Workspace
from enginecheck.engine.backends.numpy.backend import count_rows, run
from enginecheck.engine.backends.numpy.step import NumpyStep
from enginecheck.engine.backends.readers import separate, weights
from enginecheck.engine.calls import Buffer, Call, Floats, Routine
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.stored import Stored
from enginecheck.refusals import Limit, Refused, Report

RESERVED_BYTES = 256 << 20  # left to the driver, for code, graphs and cuBLAS

Work = Callable[[], None]


class CudaBackend:
    """Construction only plans, and raises Refused if the device is too small. `start` takes the memory."""

    name = "cuda"
    batch_invariant = False  # the rows of a step decide how products and attention are split

    def __init__(self, routine: Routine, device: Device) -> None:
        self.detail = f"{device.name}, CuPy {device.cupy.__version__}"
        self._device, self._tokens = device, routine.tokens
        self._tensor_cores = routine.precision == "fast" and device.has_tensor_cores
        self.detail += ", on tensor cores" * self._tensor_cores
        self._calls = [part for call in routine.calls for part, _ in separate(call, module_of)]
        queued = [call for call in self._calls if on_device(call)]
        unread = {matrix.format for call in self._calls for matrix in weights(call) if not module_of(matrix)}
        self.fallbacks = tuple(sorted(unread))
        self.modules = (GENERAL, *sorted({module_of(matrix) for call in queued for matrix in weights(call)}))

        # A buffer that no call writes is the caller's to fill, and one that no call reads is the caller's to read.
        read = {buffer.slot: buffer for call in self._calls for buffer in _inputs(call)}
        self._written = {buffer.slot: buffer for call in self._calls for buffer in outputs(call)}
        self._inputs = [buffer for slot, buffer in read.items() if slot not in self._written]
        self._results = self._written.keys() - read.keys()
        self._stale: set[int] = set()  # the slots whose mirrors are older than the last step

        self._layout, self._placement = CudaLayout(routine), Placement(queued)
        scratch = max((launches.scratch_bytes(call, routine.tokens, device.processors) for call in queued), default=0)
        self._workspace, self._mirrors = Workspace(routine, scratch), Mirrors(routine, device)
        self._graphs: dict[StepShape, list[Work]] = {}
        self._launcher: Launcher | None = None
        self._require_fit()

    def _require_fit(self) -> None:
        first_session = self._layout.memory_bytes(1)
        needs = self._placement.size + self._workspace.size + first_session + RESERVED_BYTES
        with self._device.current():
            free = self._device.free_bytes()
        limits = [Limit("device memory", free, needs, code="limit.memory", detail=f"free on {self._device.name}")]
        if shared := max(map(launches.shared_floats, self._calls), default=0):
            limits.append(Limit("floats for one head or router on the device", launches.SHARED_FLOATS, shared))
        if refusals := tuple(limit for limit in limits if limit.needs > limit.has):
            raise Refused(Report("the model", "builtin", refusals))

    def start(self) -> None:
        """Load the kernels, and copy the weights."""
        device = self._device
        banks = (call for call in self._calls if isinstance(call, calls.BankMatMul))
        picks = max(map(products.picks_of, banks), default=0)
        with device.current():
            for module in self.modules:
                device.load(module)
            self._workspace.allocate(device)
            self._placement.upload(device)
            self._table = device.pinned(8 * TABLE_WORDS * self._tokens).view(np.int64)
            orders = device.pinned(16 * picks * self._tokens).view(np.int64)
        for buffer in (*self._inputs, *(self._written[slot] for slot in self._results)):
            self._mirrors[buffer]  # made now, since a capture must not allocate
        memory = (self._placement, self._workspace, self._mirrors, self._layout)
        self._launcher = Launcher(device, *memory, orders, self._tensor_cores)

    def array(self, buffer: Buffer) -> NDArray[Any]:
        self._open()
        array = self._mirrors[buffer]
        if buffer.slot in self._stale:
            with self._device.current():
                self._download(buffer, self._tokens)
                self._device.wait()
            self._stale.remove(buffer.slot)
        return array

    def address(self, weight: Stored | Floats) -> tuple[int, str, object]:
        """Where the kernels read a weight, on which device, and what keeps that memory alive, even after `close`."""
        placement = self._open().placement
        if isinstance(weight, Scaled):
            raise ValueError(f"a weight in {weight.format} is several tensors, and has no one address")
        if weight in placement:
            return placement[weight], f"cuda:{self._device.number}", placement.owner
        raw = np.asarray(weight if isinstance(weight, np.ndarray) else weight.raw)
        return raw.ctypes.data, "cpu", raw

    def memory(self) -> CudaMemory:
        return CudaMemory(self._layout)

    def fork(self, memory: SessionMemory, length: int) -> CudaMemory:
        self._open()
        new = self.memory()
        with self._device.current():
            new.copy_from(cast(CudaMemory, memory), length, self._device, self._table)
        return new

    def memory_bytes(self, length: int) -> int:
        return self._layout.memory_bytes(length)

    def step(self, segments: Sequence[Segment], keep: Keep) -> None:
        self._open()
        rows = count_rows(segments, self._tokens)
        memories = [cast(CudaMemory, segment.memory) for segment in segments]
        if any(not fits(memory, self._layout) for memory in memories):
            raise ValueError("a segment's memory belongs to another backend")
        if not rows:
            return
        device = self._device
        with device.current():
            for memory, (_, start, count) in zip(memories, segments, strict=True):
                memory.reserve(device, start, start + count, self._table)
            shape = self._describe(segments, keep)
            replayed = rows == len(segments) <= products.FEW
            stages = self._replayed(shape) if replayed else [work for work, _ in self._stages(shape)]
            self._stale = self._written.keys() - self._results
            try:
                for work in stages:
                    work()
                device.wait()
            except BaseException:
                device.wait()  # what is queued reads the tables, which the next step rewrites
                raise
        swaps = [assignment(memory, "states", memory.next_states) for memory in memories]
        commit(segments, swaps + [assignment(memory, "next_states", memory.states) for memory in memories])

    def close(self) -> None:
        if self._launcher is None:
            return
        self._launcher, self._calls, self._graphs = None, [], {}
        del self._placement, self._workspace
        self._mirrors.clear()
        with self._device.current():
            self._device.release()

    def _open(self) -> Launcher:
        if self._launcher is None:
            raise RuntimeError("the backend is closed")
        return self._launcher

    def _describe(self, segments: Sequence[Segment], keep: Keep) -> StepShape:
        """Write the step's tables, which are those of attention.cu and recurrent.cu, and the kept rows."""
        rows: list[int] = []
        spans: list[int] = []
        kept: list[int] = []
        for memory, start, count in cast(Sequence[tuple[CudaMemory, int, int]], segments):
            first = len(rows) // 3
            for position in range(start, start + count):
                rows += (memory.table.address, position, start + count)
            spans += (memory.states.address, memory.next_states.address, first, count)
            kept += {"all": range(first, first + count), "last": [first + count - 1], "none": []}[keep]
        self._table[: len(rows) + len(spans) + len(kept)] = rows + spans + kept
        return StepShape(len(rows) // 3, len(segments), len(kept), self._workspace.table)

    def _replayed(self, shape: StepShape) -> list[Work]:
        """One graph, unless products on the host come between several."""
        if shape not in self._graphs:
            stages = self._stages(shape)
            self._graphs[shape] = [self._device.capture(work) if queued else work for work, queued in stages]
        return self._graphs[shape]

    def _stages(self, shape: StepShape) -> list[tuple[Work, bool]]:
        """The step's work in order, and whether each stage is for the device alone."""
        to, rows = self._open(), shape.rows
        table = self._table[: 3 * shape.rows + 4 * shape.segments + shape.kept]
        works: list[tuple[Work, bool]] = [(partial(self._device.upload, shape.table, table), True)]
        works += ((partial(self._upload, buffer, rows), True) for buffer in self._inputs)
        results: dict[Buffer, int] = {}
        for call in self._calls:
            if not (rows := shape.kept if isinstance(call, calls.KeepRows) else rows):
                break
            if on_device(call):
                works.append((partial(launches.launch, to, call, rows, shape), True))
            else:
                works.append((partial(self._on_host, call, rows), False))
            results |= {buffer: rows for buffer in outputs(call) if buffer.slot in self._results}
        works += ((partial(self._download, *result), True) for result in results.items())
        runs = groupby(works, lambda each: each[1])
        return [(partial(_in_order, [work for work, _ in each]), queued) for queued, each in runs]

    def _on_host(self, call: Call, rows: int) -> None:
        """A product by weights that no kernel reads. They stay in their file, and NumPy decodes a band at a time."""
        for buffer in _inputs(call):
            self._download(buffer, rows)
        self._device.wait()
        run([call], NumpyStep(self._mirrors, (), "all", rows))
        for buffer in outputs(call):
            self._upload(buffer, rows)

    def _upload(self, buffer: Buffer, rows: int) -> None:
        self._device.upload(self._workspace[buffer], self._mirrors[buffer][:rows])

    def _download(self, buffer: Buffer, rows: int) -> None:
        self._device.download(self._mirrors[buffer][:rows], self._workspace[buffer])


def _in_order(works: Sequence[Work]) -> None:
    for work in works:
        work()


def outputs(call: Call) -> list[Buffer]:
    return [product.out for product in call.products] if isinstance(call, calls.MatMul) else [call.out]


def _inputs(call: Call) -> list[Buffer]:
    buffers = list(parts(call, Buffer))
    for buffer in outputs(call):
        buffers.remove(buffer)
    return buffers
