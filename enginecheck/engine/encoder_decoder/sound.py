"""An encoder of sound on its backend. It takes one window of frames at a time."""

from contextlib import ExitStack

from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Backend, Segment
from enginecheck.engine.calls import Floats
from enginecheck.engine.compile.compiler import emit, finish
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.engine.compile.views import Views
from enginecheck.engine.encoder.tail import Tail
from enginecheck.engine.executor import Executor
from enginecheck.lowering import Plan
from enginecheck.lowering.units.encoder_decoder import FrameConv
from enginecheck.program import Graph
from enginecheck.program.reference import OPS
from enginecheck.program.task import FEATURES, TRANSCRIBE


class SoundEncoder(Executor):
    """A convolution changes the number of rows, so NumPy gathers each one's frames, and a `Tail` projects them."""

    def __init__(self, plan: Plan, views: Views, backend: str, threads: int | None) -> None:
        convolutions = [(step, step.unit) for step in plan.steps if isinstance(step.unit, FrameConv)]
        start, e = convolutions[-1][0].output, Emitter(views, whole=True)
        self.features = plan.graph.inputs[FEATURES]
        e.values[start] = e.buffer(start.size())
        emit(e, [node for node in plan.graph if node.depth > start.depth])
        routine, (self._input, self._output) = finish(e, [e.values[start], e.values[plan.graph.output]], start.size(0))
        super().__init__(TRANSCRIBE, start.size(0), choice.create(backend, routine, threads))
        self._memory = self.backend.memory()
        self._convolutions: list[tuple[FrameConv, Tail, Floats | None]] = []
        with ExitStack() as undo:
            undo.callback(self.close)
            for step, unit in convolutions:
                around = step.input.neighbours(unit.taps, unit.stride)
                graph = Graph(around.linear(unit.weight, unit.bias).activate(unit.activation))
                tail = Tail(graph, around, views, self.backend.name, threads)
                self._convolutions.append((unit, tail, views.optional(unit.positions)))
            undo.pop_all()

    def _release(self, backend: Backend | None) -> None:
        super()._release(backend)
        for _, tail, _ in self._convolutions:
            tail.backend.close()

    def __call__(self, frames: Floats) -> Floats:
        """The encoder's output for a window of [frames, mel bins]."""

        def step(backend: Backend) -> Floats:
            x = frames
            for unit, tail, positions in self._convolutions:
                x = tail(OPS["neighbours"](x, unit.taps, unit.stride))
                x += 0 if positions is None else positions
            backend.array(self._input)[:] = x
            backend.step([Segment(self._memory, 0, len(x))], "all")
            return backend.array(self._output).copy()

        return self.locked(step)
