"""A text encoder on its backend. A step takes whole sequences, packed end to end without padding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Backend, Segment, SessionMemory
from enginecheck.engine.calls import Floats
from enginecheck.engine.compile.compiler import emit, finish
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.engine.compile.views import Views
from enginecheck.engine.decoder.session import ContextFull
from enginecheck.engine.encoder.labels import labels
from enginecheck.engine.encoder.tail import Tail
from enginecheck.engine.executor import Executor
from enginecheck.engine.inputs import Row, padded, unpadded
from enginecheck.engine.tokenizing import HasTokenizer
from enginecheck.examine.footprint import PACKED_SEQUENCES, PACKED_TOKENS
from enginecheck.loader import Checkpoint
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.lowering.units.stream import Embedding
from enginecheck.lowering.units.vision import Pool
from enginecheck.program.graph import walk
from enginecheck.program.images import pool
from enginecheck.program.reference import OPS
from enginecheck.program.task import ANSWER, CLASSIFY, EMBED, TAG, TYPES, Task

if TYPE_CHECKING:
    from enginecheck.text.codec import Codec

Pick = Callable[[Row, Floats], Floats]
"""From a sequence and its hidden states to the rows that go on to the tail."""


class TextEncoder(Executor, HasTokenizer):
    """The body gives each token's hidden state. NumPy pools or picks among those, and the tail does the rest."""

    def __init__(
        self,
        task: Task,
        plan: Plan,
        weights: Weights,
        checkpoint: Checkpoint,
        codec: Callable[[], "Codec"],
        limit: int,
        backend: str,
        threads: int | None,
    ) -> None:
        views, graph, first = Views(weights), plan.graph, plan.steps[0]
        split = next((step for step in plan.steps if isinstance(step.unit, Pool)), plan.steps[-1])
        self._parts = split.unit.tokens if isinstance(split.unit, Pool) else ()
        assert isinstance(first.unit, Embedding)
        self._embedding = embedding = first.unit
        self.vocabulary, self.width = embedding.table.size(0), graph.output.size()
        self.config, self.pipeline, self._codec = checkpoint.config or {}, checkpoint.pipeline, codec
        self.labels = labels(checkpoint, self.width) if task in (CLASSIFY, TAG) else ()
        self._counts_padding = not embedding.skip_padding and self.config.get("model_type") != "opt"  # as positions
        self.is_gguf = checkpoint.container == "gguf"
        self.problem_type = self.config.get("problem_type")
        self.limit = limit  # the model's own context
        # A decoder classifies by the last token that is not its pad token, whatever the mask says.
        self.padding = self.config.get("pad_token_id") if task == CLASSIFY and self._parts == ("last",) else None

        e, nodes = Emitter(views, whole=True), walk(split.input)
        self._given = [node for node in nodes if node.op in ("input", "positions")]
        e.values |= {node: e.buffer(1, integer=True) for node in self._given}
        emit(e, nodes)
        self._fills = [each.fill for each in e.positional.values()]
        inputs = [*map(e.values.__getitem__, self._given), *(each.buffer for each in e.positional.values())]
        self._routine, (*self._inputs, self._hidden) = finish(e, [*inputs, e.values[split.input]], PACKED_TOKENS)
        self._threads = threads
        self._memories: list[SessionMemory] = []

        super().__init__(task, plan.context or 0, choice.create(backend, self._routine, threads))
        with ExitStack() as undo:
            undo.callback(self.backend.close)
            start = split.output if self._parts else split.input
            self._tail = None if start is graph.output else Tail(graph, start, views, self.backend.name, threads)
            undo.pop_all()

    def _release(self, backend: Backend | None) -> None:
        super()._release(backend)
        if self._tail:
            self._tail.backend.close()
        self._routine, self._memories = replace(self._routine, calls=()), []

    def forward(self, **inputs: Any) -> Floats:
        """The first output of the model's class. It is zero at the padding."""
        rows, length = unpadded(inputs)
        if self.task == CLASSIFY:
            if "first" in self._parts and any(row.start for row in rows):
                raise ValueError("this model classifies by a row's first token, so that padding must be on the right")
            return self.pooled(rows)
        out = padded(rows, length, self.hidden(rows) if self.task == EMBED else self.by_token(rows))
        one_each = self.task == ANSWER or str(self.config.get("architectures")).endswith("ElectraForPreTraining']")
        return np.ascontiguousarray(out[..., 0]) if one_each else out

    def hidden(self, rows: Sequence[Row], pick: Pick = lambda _, states: states.copy()) -> list[Floats]:
        """For each sequence, what `pick` makes of its hidden states, which are valid only during that call."""
        if self.is_gguf:  # llama.cpp takes every token as of type 0
            rows = [row._replace(types=0 * row.types) for row in rows]
        for row in rows:
            self._check(row)
        results: dict[int, Floats] = {}
        for numbers in _packed([len(row.ids) for row in rows]):
            some = [rows[number] for number in numbers]
            results.update(zip(numbers, self.locked(partial(self._step, some, pick)), strict=True))
        return [results[number] for number in range(len(rows))]

    def by_token(self, rows: Sequence[Row], pick: Pick = lambda _, states: states.copy()) -> list[Floats]:
        """For each sequence, the model's output for the rows that `pick` gives."""
        picked = self.hidden(rows, pick)
        if not (tail := self._tail) or not rows:
            return picked
        out = self.locked(lambda _: tail(np.concatenate(picked)))
        return np.split(out, np.cumsum([len(each) for each in picked[:-1]]))

    def pooled(self, rows: Sequence[Row], skipped: int = 0) -> Floats:
        """[sequences, width]: embeddings or class logits. The first `skipped` tokens take no part in the pooling."""

        def pick(row: Row, states: Floats) -> Floats:
            end = len(states) if self.padding is None else max(np.flatnonzero(row.ids != self.padding), default=0) + 1
            return pool(states[:end], self._parts, min(skipped, int(end) - 1))

        return np.concatenate([np.empty((0, self.width), np.float32), *self.by_token(rows, pick)])

    def _check(self, row: Row) -> None:
        ids, types, start, _ = row
        counted = start if self._embedding.positions and self._counts_padding else 0
        if len(ids) + counted > self.context:
            raise ContextFull(f"the input has {len(ids) + counted:,} tokens, and the model takes {self.context:,}")
        if len(outside := ids[(ids < 0) | (ids >= self.vocabulary)]):
            raise ValueError(f"token id {outside[0]} is out of range: the vocabulary has 0 to {self.vocabulary - 1}")
        if (table := self._embedding.types) and len(outside := types[(types < 0) | (types >= table.size(0))]):
            raise ValueError(f"token type {outside[0]} is out of range: the model has 0 to {table.size(0) - 1}")

    def _step(self, rows: Sequence[Row], pick: Pick, backend: Backend) -> list[Floats]:
        ends = np.cumsum([len(row.ids) for row in rows]).tolist()
        if ends[-1] > self._routine.tokens:
            backend = self._enlarge(backend, ends[-1])
        if self._routine.states:  # these must start at zero; a cache is simply overwritten
            self._memories = []
        self._memories += [backend.memory() for _ in range(len(rows) - len(self._memories))]
        for buffer, parts in zip(self._inputs, zip(*map(self._values, rows), strict=True), strict=True):
            backend.array(buffer)[: ends[-1]] = np.concatenate(parts).reshape(ends[-1], -1)
        backend.step(
            [Segment(memory, 0, len(row.ids)) for memory, row in zip(self._memories, rows, strict=False)], "all"
        )
        states = backend.array(self._hidden)
        return [pick(row, states[end - len(row.ids) : end]) for row, end in zip(rows, ends, strict=True)]

    def _values(self, row: Row) -> Iterator[Any]:
        """What a sequence puts into each input buffer."""
        for node in self._given:
            if node.op == "input":
                yield row.types if node.attrs["name"] == TYPES else row.ids
            else:
                yield OPS["positions"](row.ids, **node.attrs) + row.start * self._counts_padding
        end = row.start + len(row.ids)
        yield from (fill(np.arange(row.start, end), max(end, row.batch_length)) for fill in self._fills)

    def _enlarge(self, old: Backend, tokens: int) -> Backend:
        """Buffers for a whole context can take gigabytes, so they grow when a long sequence first comes."""
        routine = replace(self._routine, tokens=min(1 << (tokens - 1).bit_length(), self.context))
        new = choice.create(old.name, routine, self._threads)
        if self._backend is None:  # closed meanwhile
            new.close()
            raise RuntimeError("the engine is closed")
        self._routine, self._backend, self._memories = routine, new, []
        old.close()
        return new


def _packed(lengths: Sequence[int]) -> Iterator[list[int]]:
    """The numbers of the sequences in each step: the longest that is left, and the shortest ones that fit beside it."""
    waiting = sorted(range(len(lengths)), key=lengths.__getitem__)
    shortest = 0
    while shortest < len(waiting):
        step: list[int] = []
        room = PACKED_TOKENS
        while shortest < len(waiting) and len(step) < PACKED_SEQUENCES:
            if not step or lengths[waiting[-1]] <= room:
                step.append(waiting.pop())
            elif lengths[waiting[shortest]] <= room:
                step.append(waiting[shortest])
                shortest += 1
            else:
                break
            room -= lengths[step[-1]]
        yield step
