"""A loaded vision transformer."""

from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from enginecheck.engine import calls
from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Segment
from enginecheck.engine.calls import Floats, Routine
from enginecheck.engine.compile.compiler import emit, finish
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.engine.compile.recipes import width
from enginecheck.engine.compile.views import Views
from enginecheck.engine.engine import Engine
from enginecheck.engine.vision.pointers import DevicePtr, LoadedBlock
from enginecheck.loader import Checkpoint
from enginecheck.loader.stored import Stored
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.lowering.units.vision import Pool, ViTBlock
from enginecheck.program import images
from enginecheck.program.graph import walk
from enginecheck.refusals import Report

if TYPE_CHECKING:
    from enginecheck.engine.vision.preprocessing import Picture, Preprocessing


class VisionEngine(Engine):
    """A step takes one image. The host cuts it up and pools its tokens, and the head is a second routine."""

    def __init__(
        self, plan: Plan, weights: Weights, report: Report, checkpoint: Checkpoint, backend: str, threads: int | None
    ) -> None:
        views, embedded = Views(weights), plan.steps[0].output
        pooling = next((step for step in plan.steps if isinstance(step.unit, Pool)), None)
        hidden = pooling.input if pooling else plan.graph.output
        self.task = "classify" if pooling else "embed"
        self._codec, self._tokenizer = self.session, None
        self._checkpoint, self._layout = checkpoint, embedded.attrs
        self._channels, *self._patch = (embedded.inputs[1].size(axis) for axis in (1, 2, 3))
        self._terms = (
            views.optional(embedded.inputs[2]),
            views.optional(embedded.inputs[3]),
            views.vector(embedded.inputs[4]),
        )

        e, matrix = Emitter(views, fuse=True), views.flattened(embedded.inputs[1])
        rows, offsets, projected = e.buffer(matrix.columns), e.buffer(matrix.rows), e.buffer(matrix.rows)
        e.calls.append(calls.MatMul(rows, (calls.Product(projected, matrix),)))
        e.values[embedded] = e.call(calls.Combine, matrix.rows, projected, offsets, "add")
        emit(e, [node for node in walk(hidden) if node.depth > embedded.depth])
        tokens = (plan.context or 0) if self._layout["resize"] else len(self._terms[2])
        routine, self._ends = finish(e, [rows, offsets, e.values[hidden]], tokens)
        self._tokens, self._head = tokens, None
        with ExitStack() as undo:
            self._start(plan, report, choice.create(backend, routine, threads))
            undo.callback(self._open().close)
            self._memory: Any = self._open().memory()
            self.blocks = self._blocks(routine, sum(isinstance(step.unit, ViTBlock) for step in plan.steps))
            if pooling:
                e = Emitter(views)
                pooled = e.values[pooling.output] = e.buffer(width(pooling.output))
                emit(e, [node for node in plan.graph if node.depth > pooling.output.depth])
                routine, self._head_ends = finish(e, [pooled, e.values[plan.graph.output]], tokens=1)
                self._head, self._parts = choice.create(self.backend, routine, 1), pooling.output.attrs["parts"]
                self.labels = _labels(checkpoint, plan.graph.output.size())
            undo.pop_all()

    def _blocks(self, routine: Routine, count: int) -> list[LoadedBlock]:
        """Read off the calls, so that these are the very weights that the kernels are given."""
        terms: list[Stored | Floats | None] = []
        for call in routine.calls[1:]:
            if isinstance(call, calls.Normalize):
                terms += call.gain, call.bias
            elif isinstance(call, calls.MatMul):
                terms += call.products[0].matrix, call.products[0].bias
        # CLIP has a norm before its blocks: a block's own first norm is the one just before the first matrix.
        first = next(index for index, term in enumerate(terms) if not isinstance(term, np.ndarray | None)) - 2
        pointers = [None if term is None else self._pointer(term) for term in terms[first : first + 12 * count]]
        return [LoadedBlock(*pointers[at : at + 12]) for at in range(0, len(pointers), 12)]  # type: ignore[arg-type]

    def _pointer(self, term: Stored | Floats) -> DevicePtr | None:
        array = term if isinstance(term, np.ndarray) else term.raw
        if array is None:
            return None
        on_device = getattr(self._backend, "address", None)
        address, device, owner = on_device(term) if on_device else (array.ctypes.data, "cpu", array)
        if isinstance(term, np.ndarray):
            return DevicePtr(address, term.shape, "F32", device, owner)
        return DevicePtr(address, (term.rows, term.columns), term.format, device, owner)

    def _release(self, backend: choice.Described | None) -> None:
        super()._release(backend)
        if self._head:
            self._head.close()
        self.blocks, self._memory = (), None

    def session(self) -> NoReturn:
        raise TypeError("this is a vision model, which takes images: use encode or classify")

    def encode(self, pixels: ArrayLike) -> Floats:
        batch = np.asarray(pixels)
        if batch.ndim != 4 or batch.shape[1] != self._channels or not len(batch) or batch.dtype.kind != "f":
            wanted = f"floats of [batch, {self._channels}, height, width]"
            raise ValueError(f"pixels must be {wanted}, not {batch.dtype} of {list(batch.shape)}")
        grid = batch.shape[2] // self._patch[0], batch.shape[3] // self._patch[1]
        leading = self._terms[1] is not None
        count = grid[0] * grid[1] + leading
        if count > self._tokens and self._layout["resize"]:
            raise ValueError(f"the image has {count:,} tokens; load the model with a context of at least that many")
        offsets = images.offsets(*self._terms, grid, self._layout["grid"], self._layout["resize"])
        out = np.empty((len(batch), *offsets.shape), np.float32)

        def step(rows: Floats, result: Floats, backend: choice.Described) -> None:
            backend.array(self._ends[0])[:count], backend.array(self._ends[1])[:count] = rows, offsets
            backend.step([Segment(self._memory, 0, count)], "all")
            result[:] = backend.array(self._ends[2])[:count]

        for image, result in zip(batch, out, strict=True):
            self._in_turn(partial(step, images.patches(image, tuple(self._patch), leading)[0], result))
        return out

    def classify(self, pixels: ArrayLike) -> Floats:
        if not (head := self._head):
            raise TypeError("this checkpoint has no classifier; encode gives its hidden states")
        hidden = self.encode(pixels)
        out = np.empty((len(hidden), len(self.labels)), np.float32)

        def steps(_: choice.Described) -> None:
            for tokens, result in zip(hidden, out, strict=True):
                head.array(self._head_ends[0])[:] = images.pool(tokens, self._parts)
                head.step([Segment(head.memory(), 0, 1)], "all")
                result[:] = head.array(self._head_ends[1])[0]

        self._in_turn(steps)
        return out

    @cached_property
    def _preprocessing(self) -> "Preprocessing":
        from enginecheck.engine.vision.preprocessing import read_preprocessing

        return read_preprocessing(self._checkpoint)

    def preprocess(self, image: "Picture") -> Floats:
        return self._preprocessing(image, self._channels)


def _labels(checkpoint: Checkpoint, count: int) -> list[str]:
    """A name for each class; its number where the config has none."""
    config = checkpoint.config or {}
    names = config.get("id2label") or config.get("label_names")
    names = dict(enumerate(names)) if isinstance(names, list) else names if isinstance(names, dict) else {}
    return [str(names.get(str(index), names.get(index, f"class {index}"))) for index in range(count)]
