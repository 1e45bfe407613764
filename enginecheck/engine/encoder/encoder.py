"""A vision transformer on its backend."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from enginecheck.engine import calls
from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Backend, Segment, SessionMemory
from enginecheck.engine.calls import Floats, Routine
from enginecheck.engine.compile.compiler import emit, finish
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.engine.compile.views import Views
from enginecheck.engine.encoder.labels import labels
from enginecheck.engine.encoder.pointers import DevicePtr, LoadedBlock
from enginecheck.engine.encoder.tail import Tail
from enginecheck.engine.executor import Executor
from enginecheck.loader import Checkpoint
from enginecheck.loader.stored import Stored
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.lowering.units.vision import Pool, ViTBlock
from enginecheck.program import images
from enginecheck.program.graph import walk
from enginecheck.program.task import Task

if TYPE_CHECKING:
    from enginecheck.engine.encoder.preprocessing import Picture, Preprocessing


class Encoder(Executor):
    """A step takes one whole image. NumPy cuts it into patches beforehand, and pools its tokens afterwards."""

    def __init__(
        self, task: Task, plan: Plan, weights: Weights, checkpoint: Checkpoint, backend: str, threads: int | None
    ) -> None:
        views, embedded = Views(weights), plan.steps[0].output
        pooling = next((step for step in plan.steps if isinstance(step.unit, Pool)), None)
        hidden = pooling.input if pooling else plan.graph.output
        _, projection, bias, class_token, positions = embedded.inputs
        self._checkpoint, self._grid, self._resize = checkpoint, embedded.attrs["grid"], embedded.attrs["resize"]
        self._channels, *self._patch = (projection.size(axis) for axis in (1, 2, 3))
        self._bias, self._class_token = views.optional(bias), views.optional(class_token)
        self._positions = views.vector(positions)

        # hidden = blocks(patches @ projection.T + offsets), where `offsets` has the bias, class token and positions.
        e, matrix = Emitter(views, fuse=True), views.flattened(projection)
        patches, offsets, projected = e.buffer(matrix.columns), e.buffer(matrix.rows), e.buffer(matrix.rows)
        e.calls.append(calls.MatMul(patches, (calls.Product(projected, matrix),)))
        e.values[embedded] = e.call(calls.Combine, matrix.rows, projected, offsets, "add")
        emit(e, [node for node in walk(hidden) if node.depth > embedded.depth])
        self._step_tokens = (plan.context or 0) if self._resize else len(self._positions)
        routine, ends = finish(e, [patches, offsets, e.values[hidden]], self._step_tokens)
        self._patches, self._offsets, self._hidden = ends

        super().__init__(task, plan.context or 0, choice.create(backend, routine, threads))
        with ExitStack() as undo:
            undo.callback(self.backend.close)
            self._memory: SessionMemory | None = None  # the keys and values of one image, which the next overwrites
            self.blocks: Sequence[LoadedBlock] = self._blocks(
                routine, sum(isinstance(step.unit, ViTBlock) for step in plan.steps)
            )
            self.labels = labels(checkpoint, plan.graph.output.size()) if pooling else ()
            self.classifier = Tail(plan.graph, pooling.output, views, self.backend.name, 1) if pooling else None
            self._parts = pooling.output.attrs["parts"] if pooling else ()
            undo.pop_all()

    def _blocks(self, routine: Routine, count: int) -> list[LoadedBlock]:
        """The blocks' weights, taken from the calls so that they are the ones that the kernels read."""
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

    def _release(self, backend: Backend | None) -> None:
        super()._release(backend)
        if self.classifier:
            self.classifier.backend.close()
        self.blocks, self._memory = (), None

    def encode(self, pixels: ArrayLike) -> Floats:
        """[batch, tokens, hidden], for pixels of [batch, channels, height, width]."""
        batch = np.asarray(pixels)
        if batch.ndim != 4 or batch.shape[1] != self._channels or not len(batch) or batch.dtype.kind != "f":
            wanted = f"floats of [batch, {self._channels}, height, width]"
            raise ValueError(f"pixels must be {wanted}, not {batch.dtype} of {list(batch.shape)}")
        grid = batch.shape[2] // self._patch[0], batch.shape[3] // self._patch[1]
        leading = self._class_token is not None
        count = grid[0] * grid[1] + leading
        if count > self._step_tokens and self._resize:
            raise ValueError(f"the image has {count:,} tokens; load the model with a context of at least that many")
        offsets = images.offsets(self._bias, self._class_token, self._positions, grid, self._grid, self._resize)
        out = np.empty((len(batch), *offsets.shape), np.float32)

        def step(patches: Floats, result: Floats, backend: Backend) -> None:
            self._memory = self._memory or backend.memory()
            backend.array(self._patches)[:count], backend.array(self._offsets)[:count] = patches, offsets
            backend.step([Segment(self._memory, 0, count)], "all")
            result[:] = backend.array(self._hidden)[:count]

        for image, result in zip(batch, out, strict=True):
            self.locked(partial(step, images.patches(image, tuple(self._patch), leading)[0], result))
        return out

    def classify(self, pixels: ArrayLike) -> Floats | None:
        """[batch, labels], or None if the model has no classifier."""
        if not (classifier := self.classifier):
            return None
        pooled = np.concatenate([images.pool(each, self._parts) for each in self.encode(pixels)])
        return self.locked(lambda _: classifier(pooled))

    def forward(self, **inputs: Any) -> Floats:
        """The class logits, or else the last hidden state."""
        if inputs.keys() != {"pixel_values"}:
            raise TypeError(f"`forward` takes pixel_values for this model, and was given {', '.join(inputs) or 'none'}")
        logits = self.classify(inputs["pixel_values"])
        return self.encode(inputs["pixel_values"]) if logits is None else logits

    @cached_property
    def _preprocessing(self) -> "Preprocessing":
        from enginecheck.engine.encoder.preprocessing import read_preprocessing

        return read_preprocessing(self._checkpoint)

    def preprocess(self, image: "Picture") -> Floats:
        """[1, channels, height, width], as the checkpoint's image processor gives."""
        return self._preprocessing(image, self._channels)
