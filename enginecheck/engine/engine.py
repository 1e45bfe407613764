"""A loaded model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from enginecheck.engine.backends import choice
from enginecheck.engine.backends.base import Keep, Segment
from enginecheck.engine.compile.compiler import compile_plan
from enginecheck.engine.compile.views import Views
from enginecheck.engine.sampling import Sampler
from enginecheck.engine.session import Batch, ContextFull, Ids, Logits, Part, Session
from enginecheck.engine.turns import T, Turns
from enginecheck.examine.footprint import native_step_tokens, step_tokens
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.refusals import Report

if TYPE_CHECKING:
    from enginecheck.engine.vision.pointers import LoadedBlock
    from enginecheck.engine.vision.preprocessing import Picture
    from enginecheck.text.codec import Codec

__all__ = ["ContextFull", "Engine", "Ids", "Logits", "Session"]

_NO_IMAGES = "this is a language model, which takes token ids and no images"


class Engine:
    """Made by `load`. It serves any number of sessions and threads, one step at a time."""

    blocks: "Sequence[LoadedBlock]" = ()
    labels: Sequence[str] = ()
    task = "generate"

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        report: Report | Callable[[], Report],
        codec: Callable[[], "Codec"],
        backend: str = "auto",
        threads: int | None = None,
        tapped: bool = False,
    ) -> None:
        self._codec = codec
        self._tokenizer: Codec | None = None
        self.vocabulary = plan.graph.output.size()
        compiled = compile_plan(plan, Views(weights), step_tokens(plan.context or 0), tapped)
        self._tokens, self._ids, self._results = compiled.routine.tokens, compiled.ids, compiled.outputs
        self._positional, self._refill = compiled.positional, plan.refill
        self._start(plan, report, choice.create(backend, compiled.routine, threads))
        if self.backend == "native":
            self._tokens = min(self._tokens, native_step_tokens(plan.graph))

    def _start(self, plan: Plan, report: Report | Callable[[], Report], backend: choice.Described) -> None:
        self._report = report
        self.context: int = plan.context or 0
        self.backend, self.detail, self.fallbacks = backend.name, backend.detail, backend.fallbacks
        self._backend: choice.Described | None = backend
        self._turns = Turns()

    def __reduce__(self) -> NoReturn:
        raise TypeError("an engine cannot be copied or pickled: share it between threads, or load it in each process")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the backend's threads, and let go of the weights. It waits for a step that is under way."""
        backend, self._backend = self._backend, None
        # In a signal handler, the step under way is this thread's own, and closes the backend when it ends.
        if not self._turns.entered():
            self._turns.run(partial(self._release, backend))

    def _release(self, backend: choice.Described | None) -> None:
        if backend:
            backend.close()

    @property
    def report(self) -> Report:
        """The verdict that admitted the model, with its warnings. Reading it first parses the tokenizer."""
        return self._report() if callable(self._report) else self._report

    @property
    def tokenizer(self) -> "Codec":
        """The checkpoint's tokenizer, chat template and stop tokens. Raises TextError if it has no usable one."""
        # Not a cached_property, whose lock in Python 3.11 a forked child could inherit while it is held.
        if self._tokenizer is None:
            self._tokenizer = self._codec()
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, codec: "Codec") -> None:
        self._tokenizer = codec

    def session(self) -> Session:
        """A new, empty sequence."""
        return Session(self)

    def logits(self, ids: Ids) -> Logits:
        """[len(ids), vocabulary]: the logits at each position of a new sequence."""
        return self._outputs(ids)[0]

    def _outputs(self, ids: Ids) -> list[Logits]:
        """The logits of a new sequence, then the stream after each unit if the engine is tapped."""
        session = self.session()
        tokens = self._checked(session, ids)
        outs = [np.empty((len(tokens), buffer.width), np.float32) for buffer in self._results]
        for start in range(0, len(tokens), self._tokens):
            rows = slice(start, start + self._tokens)
            part = Part(session._memory, start, tokens[rows], len(tokens))
            self._in_turn(partial(self._step, parts=[part], keep="all", outs=[out[rows] for out in outs]))
        return outs

    def feed_many(self, feeds: Sequence[tuple[Session, Ids]] | Mapping[Session, Ids]) -> Logits:
        """[len(feeds), vocabulary]: `feed` on several sessions in shared steps, which read each weight once."""
        pairs = list(feeds.items() if isinstance(feeds, Mapping) else feeds)
        if len({session for session, _ in pairs}) < len(pairs):
            raise ValueError("a session can be fed only once in one call")
        batch = Batch([(session, self._checked(session, ids)) for session, ids in pairs])
        out = np.empty((len(pairs), self.vocabulary), np.float32)

        def step(backend: choice.Described) -> None:
            first = batch.done
            parts, last = batch.next_step(backend, self._tokens)
            self._step(backend, parts, "last" if last else "none", [out[first : batch.done]] if last else [])

        while batch.done < len(pairs):
            self._in_turn(step)
        return out

    def generate(
        self,
        prompt_or_messages: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = 256,
        temperature: float | None = 0.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Sequence[str] | None = (),
        chat: bool | None = None,
    ) -> Iterator[str]:
        """Yield the answer's text as it comes, up to a stop token, a `stop` string, `max_tokens` or a full context.

        Messages go through the chat template. So does a string, as one user message, if there is a template and `chat`
        is not False.
        """
        from enginecheck.engine.generate import stream

        feed, sampler = self.session().feed, Sampler(0.0 if temperature is None else temperature, top_k, top_p, seed)
        ids = self.tokenizer.prompt_ids(prompt_or_messages, chat=chat, room=self.context)
        return stream(self.tokenizer, feed, ids, sampler, max_tokens=max_tokens, room=self.context, stop=stop)

    def encode(self, pixels: ArrayLike) -> Logits:
        """A vision model's last hidden state, [batch, tokens, hidden], for pixels of [batch, channels, h, w]."""
        raise TypeError(_NO_IMAGES)

    def classify(self, pixels: ArrayLike) -> Logits:
        """A vision model's class logits, [batch, labels]."""
        raise TypeError(_NO_IMAGES)

    def preprocess(self, image: "Picture") -> Logits:
        """An image file or a PIL image as the pixels that a vision model takes: [1, channels, h, w]."""
        raise TypeError(_NO_IMAGES)

    def _open(self) -> choice.Described:
        if (backend := self._backend) is None:  # read once, since `close` may come at any moment
            raise RuntimeError("the engine is closed")
        return backend

    def _checked(self, session: Session, ids: Ids) -> NDArray[np.int32]:
        if session._engine is not self:
            raise ValueError("the session belongs to another engine")
        tokens = np.array(ids)  # a copy, which no other thread can change once it is checked
        if tokens.ndim != 1 or not len(tokens):
            raise ValueError(f"ids must be a flat list of at least one token id, not of shape {tokens.shape}")
        whole = tokens.dtype.kind in "iu" or all(type(token) is int for token in ids)
        if not whole:
            raise ValueError(f"token ids must be whole numbers, not {tokens.dtype}")
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise ValueError(f"token id {outside[0]} is out of range: the vocabulary has 0 to {self.vocabulary - 1}")
        session._require_room(len(tokens))
        return tokens.astype(np.int32)

    def _in_turn(self, work: Callable[[choice.Described], T]) -> T:
        """Run `work` on the backend, while no other thread does."""

        def turn() -> T:
            backend = self._open()
            try:
                return work(backend)
            finally:
                if self._backend is None:  # `close` came meanwhile
                    self._release(backend)

        return self._turns.run(turn)

    def _step(self, backend: choice.Described, parts: Sequence[Part], keep: Keep, outs: Sequence[Logits]) -> None:
        """One step, with the kept rows in `outs`."""
        row = 0
        for _, start, ids, total in parts:
            rows = slice(row, row := row + len(ids))
            backend.array(self._ids)[rows, 0] = ids
            positions = np.arange(start, start + len(ids))
            for buffer, fill in self._positional:
                backend.array(buffer)[rows] = fill(positions, total)
        backend.step([Segment(part.memory, part.start, len(part.ids)) for part in parts], keep)
        for out, buffer in zip(outs, self._results, strict=False):
            out[:] = backend.array(buffer)[: len(out)]
