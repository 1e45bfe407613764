"""The last units of an encoder, which work on rows that are pooled or picked between two steps."""

import numpy as np

from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Segment
from enginecheck.engine.calls import Floats
from enginecheck.engine.compile.compiler import emit, finish
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.engine.compile.recipes import width
from enginecheck.engine.compile.views import Views
from enginecheck.examine.footprint import TAIL_ROWS
from enginecheck.program import Graph, TracedTensor


class Tail:
    """What follows `start` in a graph, as a routine with a backend of its own."""

    def __init__(self, graph: Graph, start: TracedTensor, views: Views, backend: str, threads: int | None) -> None:
        e = Emitter(views)
        row = e.values[start] = e.buffer(width(start))
        emit(e, [node for node in graph if node.depth > start.depth])
        routine, (self._input, self._output) = finish(e, [row, e.values[graph.output]], TAIL_ROWS)
        self.backend = choice.create(backend, routine, threads)

    def __call__(self, rows: Floats) -> Floats:
        """The graph's output for each row."""
        out = np.empty((len(rows), self._output.width), np.float32)
        for first in range(0, len(rows), TAIL_ROWS):
            some = rows[first : first + TAIL_ROWS]
            self.backend.array(self._input)[: len(some)] = some
            self.backend.step([Segment(self.backend.memory(), 0, len(some))], "all")
            out[first : first + len(some)] = self.backend.array(self._output)[: len(some)]
        return out
