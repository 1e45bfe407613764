"""Encodes a routine once as C structs, and replays it for each step."""

import weakref
from collections.abc import Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any, cast, get_args

from numpy.typing import NDArray

from enginecheck.engine.backends.base import Keep, Segment, SessionMemory, assignment, commit, crossed, fits
from enginecheck.engine.backends.native import words
from enginecheck.engine.backends.native.library import Library
from enginecheck.engine.backends.native.matrices import convert
from enginecheck.engine.backends.native.memory import NativeLayout, NativeMemory
from enginecheck.engine.backends.native.recorder import Converted, Recorder
from enginecheck.engine.backends.numpy.backend import count_rows, run
from enginecheck.engine.backends.numpy.step import NumpyStep
from enginecheck.engine.backends.readers import separate, weights
from enginecheck.engine.backends.slots import Slots
from enginecheck.engine.calls import Buffer, Call, Lookup, Routine
from enginecheck.loader.formats.types import GGML_BLOCKS

KEEP = {keep: number for number, keep in enumerate(get_args(Keep))}
INSTRUCTION_BYTES = 16

# A step of more than LONG_ROWS rows returns to Python after every LONG_CALLS calls, so that Ctrl-C gets through.
LONG_ROWS = 32
LONG_CALLS = 32


class NativeBackend:
    """`instruction_set` is one of the library's, and the best by default."""

    name = "native"

    def __init__(self, library: Library, routine: Routine, threads: int, instruction_set: str | None = None) -> None:
        instruction_set = instruction_set or library.instruction_sets[0]
        if instruction_set not in library.instruction_sets:
            raise ValueError(f"this CPU runs {', '.join(library.instruction_sets)}, not {instruction_set}")
        self.detail = f"{instruction_set}, {threads} thread{'s' * (threads > 1)}"
        fast = routine.precision == "fast"
        converted = cast(Converted, cache(partial(convert, formats=library.formats, fast=fast)))
        parts = [part for call in routine.calls for part in separate(call, converted)]
        left = (matrix for call, native in parts if not native for matrix in weights(call))
        self.fallbacks = tuple(sorted({matrix.format for matrix in left if not converted(matrix)}))
        products = (call for call, native in parts if native and not isinstance(call, Lookup))
        formats = {matrix.format for call in products for matrix in weights(call)}
        rounded, pairs = fast or not formats.isdisjoint(GGML_BLOCKS), fast and instruction_set == library.bf16_set
        self.detail += ", in BF16" * (pairs and "BF16" in formats)

        self._library, self._tokens = library, routine.tokens
        self._slots = Slots(routine)
        self._layout = NativeLayout(routine, half=rounded and not crossed(routine))
        self._recorder: Recorder | None = Recorder(library, self._slots, self._layout, converted, fast, pairs)
        self._runs: list[range | list[Call]] = []  # a range of the instructions, or calls for NumPy
        instructions: list[int] = []
        for native, group in groupby(parts, lambda part: part[1]):
            sequence, first = [call for call, _ in group], len(instructions) // 2
            if native:
                instructions += (word for call in sequence for word in self._recorder.instruction(call))
            self._runs.append(range(first, first + len(sequence)) if native else sequence)
        self.batch_invariant = all(native for _, native in parts)
        self._instructions = words.record(*instructions)
        self._start = words.address(self._instructions)

        self._machine = library.open(
            instruction_set.encode(), threads, self._tokens, self._start, len(instructions) // 2
        )
        if not self._machine:
            raise MemoryError("the system has no room for the native backend's scratch memory")
        self._close = weakref.finalize(self, library.close, self._machine)
        self._close.atexit = False  # a daemon thread may still be in a step then

    def array(self, buffer: Buffer) -> NDArray[Any]:
        return self._slots[buffer]

    def memory(self) -> NativeMemory:
        return NativeMemory(self._layout)

    def fork(self, memory: SessionMemory, length: int) -> NativeMemory:
        new = self.memory()
        new.copy_from(cast(NativeMemory, memory), length)
        return new

    def memory_bytes(self, length: int) -> int:
        return self._layout.memory_bytes(length)

    def step(self, segments: Sequence[Segment], keep: Keep) -> None:
        if not self._close.alive:
            raise RuntimeError("the backend is closed")
        rows = count_rows(segments, self._tokens)
        memories = [cast(NativeMemory, segment.memory) for segment in segments]
        if any(not fits(memory, self._layout) for memory in memories):
            raise ValueError("a segment's memory belongs to another backend")
        # The kernels change states in place. A step that returns to Python midway can be cut short, and so gets copies.
        in_parts = rows > LONG_ROWS or any(not isinstance(part, range) for part in self._runs)
        states = [memory.copied_states() if in_parts else memory.states for memory in memories]
        fields: list[int] = []
        row = 0
        for memory, own, (_, start, count) in zip(memories, states, segments, strict=True):
            memory.reserve(start, start + count)
            fields += (words.address(memory.table), words.address(own), start, count, row)
            row += count
        table = words.record(*fields)
        step = words.record(rows, KEEP[keep], self._layout.half, len(segments), words.address(table))

        calls = len(self._instructions) // 2
        if in_parts:
            self._replay(step, segments, keep, LONG_CALLS if rows > LONG_ROWS else calls)
            commit(segments, (assignment(memory, "states", own) for memory, own in zip(memories, states, strict=True)))
        else:
            commit(segments, [partial(self._library.run, self._machine, words.address(step), self._start, calls)])

    def _replay(self, step: words.Record, segments: Sequence[Segment], keep: Keep, stride: int) -> None:
        for part in self._runs:
            if isinstance(part, range):
                for first in part[::stride]:
                    start, count = self._start + first * INSTRUCTION_BYTES, min(stride, part.stop - first)
                    self._library.run(self._machine, words.address(step), start, count)
            else:
                run(part, NumpyStep(self._slots, segments, keep, int(step[0])))

    def close(self) -> None:
        self._close()
        self._recorder = None
        self._runs = []
        self._slots.clear()
