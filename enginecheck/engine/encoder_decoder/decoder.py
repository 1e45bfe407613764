"""A decoder that attends to an encoder's output, on its backend."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Backend, Keep, Segment, SessionMemory
from enginecheck.engine.calls import Floats
from enginecheck.engine.compile.compiler import compile_crossed
from enginecheck.engine.compile.views import Views
from enginecheck.engine.decoder.session import ContextFull
from enginecheck.engine.executor import Executor
from enginecheck.examine.footprint import native_step_tokens
from enginecheck.lowering import Plan
from enginecheck.program.task import Task


@dataclass
class Decoding:
    """One sequence's caches. `source` counts the encoder's rows in them, and `first` is the first token's position."""

    memory: SessionMemory
    source: int
    first: int = 0


class CrossDecoder(Executor):
    """If it is `tapped`, a step also keeps the residual stream after each unit."""

    def __init__(self, task: Task, plan: Plan, views: Views, backend: str, threads: int | None, tapped: bool) -> None:
        self._tokens = native_step_tokens(plan.graph)
        compiled = compile_crossed(plan, views, self._tokens, tapped)
        routine, self._ids, self._positional, self._results, self._span, filler, self._source = compiled
        super().__init__(task, plan.context or 0, choice.create(backend, routine, threads))
        with ExitStack() as undo:
            undo.callback(self.backend.close)
            self._filler = choice.create(self.backend.name, filler, threads)
            undo.pop_all()

    def _release(self, backend: Backend | None) -> None:
        super()._release(backend)
        self._filler.close()

    def begin(self, source: Floats, first: int = 0) -> Decoding:
        """An empty sequence that attends to these rows."""
        memory = self.backend.memory()

        def fill(start: int, _: Backend) -> None:
            rows = source[start : start + self._tokens]
            self._filler.array(self._source)[: len(rows)] = rows
            self._filler.step([Segment(memory, start, len(rows))], "all")

        for start in range(0, len(source), self._tokens):
            self.locked(partial(fill, start))
        memory.length = 0
        return Decoding(memory, len(source), first)

    def feed(self, decoding: Decoding, ids: Any, keep: Keep = "last") -> list[Floats]:
        """Append ids that are in the vocabulary. Gives the output and then any taps, for them all or for the last."""
        if (total := decoding.first + decoding.memory.length + len(ids)) > self.context:
            raise ContextFull(f"the decoder's input has {total:,} tokens, and the model takes {self.context:,}")
        parts = [
            self.locked(partial(self._step, decoding, np.asarray(ids[start : start + self._tokens]), keep))
            for start in range(0, len(ids), self._tokens)
        ]
        return parts[-1] if keep == "last" else [np.concatenate(each) for each in zip(*parts, strict=True)]

    def _step(self, decoding: Decoding, ids: NDArray[np.integer], keep: Keep, backend: Backend) -> list[Floats]:
        start, count = decoding.memory.length, len(ids)
        positions = np.arange(start, start + count) + decoding.first
        backend.array(self._ids)[:count, 0] = ids
        backend.array(self._span)[:count] = 0, decoding.source - 1
        for buffer, fill in self._positional:
            backend.array(buffer)[:count] = fill(positions, positions[-1] + 1)
        backend.step([Segment(decoding.memory, start, count)], keep)
        return [backend.array(buffer)[: count if keep == "all" else 1].copy() for buffer in self._results]
