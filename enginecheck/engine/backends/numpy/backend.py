"""Runs a routine's calls one by one."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine import calls
from enginecheck.engine.backends.base import Keep, Segment, SessionMemory, assignment, commit
from enginecheck.engine.backends.numpy import matrices, mixers, rows, sparse
from enginecheck.engine.backends.numpy.step import NumpyMemory, NumpyStep
from enginecheck.engine.backends.paging import Paging
from enginecheck.engine.backends.slots import Slots
from enginecheck.examine.footprint import PAGE

KERNELS: dict[type, Callable[[Any, NumpyStep], None]] = {
    calls.Lookup: matrices.lookup,
    calls.MatMul: matrices.matmul,
    calls.BankMatMul: matrices.bank_matmul,
    calls.Normalize: rows.normalize,
    calls.Activate: rows.activate,
    calls.Xielu: rows.xielu,
    calls.RoundInt8: rows.round_int8,
    calls.Combine: rows.combine,
    calls.Affine: rows.affine,
    calls.Gather: rows.gather,
    calls.Rotate: rows.rotate,
    calls.Attend: mixers.attend,
    calls.Convolve: mixers.convolve,
    calls.DeltaRule: mixers.delta_rule,
    calls.Scan: mixers.scan,
    calls.Softmax: rows.softmax,
    calls.Route: rows.route,
    calls.Pick: rows.pick,
    calls.SparseMix: rows.sparse_mix,
    calls.Mix: rows.mix,
    calls.KeepRows: rows.keep_rows,
    **sparse.KERNELS,
}


def run(sequence: Iterable[calls.Call], step: NumpyStep) -> None:
    with np.errstate(all="ignore"):  # exp overflows on purpose, and NaN in the weights shows in the logits
        for call in sequence:
            if step.rows:
                KERNELS[type(call)](call, step)


class NumpyBackend:
    name = "numpy"
    detail = f"NumPy {np.__version__}"
    fallbacks: tuple[str, ...] = ()
    batch_invariant = False  # BLAS orders its sums by the shapes

    def __init__(self, routine: calls.Routine) -> None:
        self._routine = routine
        self._slots = Slots(routine)
        self._paging = Paging(routine, PAGE, lambda _: 0)  # it has no pages, but drops positions as if it had

    def array(self, buffer: calls.Buffer) -> NDArray[Any]:
        return self._slots[buffer]

    def memory(self) -> NumpyMemory:
        return NumpyMemory(self._routine, self._paging)

    def fork(self, memory: SessionMemory, length: int) -> NumpyMemory:
        new = self.memory()
        new.copy_from(cast(NumpyMemory, memory), length)
        return new

    def memory_bytes(self, length: int) -> int:
        caches, kept = self._routine.caches, self._paging.kept(length)
        values = sum((kept if c.window else length) // c.ratio * c.heads * (c.key_size + c.value_size) for c in caches)
        return 4 * (values + 2 * sum(state.size for state in self._routine.states))

    def step(self, segments: Sequence[Segment], keep: Keep) -> None:
        step = NumpyStep(self._slots, segments, keep, count_rows(segments, self._routine.tokens))
        for memory, start, span in step.sessions():
            memory.reserve(start, start + span.stop - span.start)
        run(self._routine.calls, step)
        commit(segments, (assignment(memory, "states", states) for memory, states in step.states.items()))

    def close(self) -> None:
        self._routine = calls.Routine((), (), (), (), 0)
        self._slots.clear()


def count_rows(segments: Sequence[Segment], most: int) -> int:
    """The rows of a step, which must fit the buffers."""
    if any(segment.start < 0 or segment.count < 1 for segment in segments):
        raise ValueError("a segment needs a position of 0 or more, and at least one token")
    total = sum(segment.count for segment in segments)
    if total > most:
        raise ValueError(f"a step takes at most {most} tokens, not {total}")
    return total
