"""A loaded model, and the sessions that run on it."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from enginecheck.engine import backends
from enginecheck.engine.backend import Keep, Segment
from enginecheck.engine.compiler import compile_plan
from enginecheck.engine.footprint import native_step_tokens, step_tokens
from enginecheck.engine.sampling import Sampler
from enginecheck.engine.views import Views
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.refusals import Report

if TYPE_CHECKING:
    from enginecheck.engine.text.codec import Codec
    from enginecheck.engine.vision.pointers import LoadedBlock
    from enginecheck.engine.vision.preprocessing import Picture

_NO_IMAGES = "this is a language model, which takes token ids and no images"

Ids = Sequence[int] | NDArray[np.integer]
Logits = NDArray[np.float32]


class ContextFull(ValueError):
    """The ids do not fit into what is left of the context. Nothing was fed."""


class Session:
    """One sequence, with a cache of its own."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._memory = engine._open().memory()
        self._length = 0

    @property
    def length(self) -> int:
        """The number of tokens fed so far."""
        return self._length

    def feed(self, ids: Ids) -> Logits:
        """Append ids, and give the logits for the last of them. After a ValueError the session is as it was."""
        return self._engine.feed_many([(self, ids)])[0]  # type: ignore[no-any-return]


class Engine:
    """Made by `load`. It serves any number of sessions and threads, one step at a time."""

    blocks: "Sequence[LoadedBlock]" = ()
    labels: Sequence[str] = ()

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
        self.vocabulary = plan.graph.output.size()
        compiled = compile_plan(plan, Views(weights), step_tokens(plan.context or 0), tapped)
        self._tokens, self._ids, self._results = compiled.routine.tokens, compiled.ids, compiled.outputs
        self._positional = compiled.positional
        self._start(plan, report, backends.create(backend, compiled.routine, threads))
        if self.backend == "native":
            self._tokens = min(self._tokens, native_step_tokens(plan.graph))

    def _start(self, plan: Plan, report: Report | Callable[[], Report], backend: backends.Described) -> None:
        self._report = report
        self.context: int = plan.context or 0
        self.backend, self.detail, self.fallbacks = backend.name, backend.detail, backend.fallbacks
        self._backend: backends.Described | None = backend
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the backend's threads, and let go of the weights. It waits for a step that is under way."""
        with self._lock:
            if self._backend:
                self._backend.close()
            self._backend = None

    @property
    def report(self) -> Report:
        """The verdict that admitted the model, with its warnings. Reading it first parses the tokenizer."""
        return self._report() if callable(self._report) else self._report

    @cached_property
    def tokenizer(self) -> "Codec":
        """The checkpoint's tokenizer, chat template and stop tokens. Raises TextError if it has no usable one."""
        return self._codec()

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
            part = slice(start, start + self._tokens)
            self._step([(session, tokens[part], len(tokens))], "all", *(out[part] for out in outs))
        return outs

    def feed_many(self, feeds: Sequence[tuple[Session, Ids]] | Mapping[Session, Ids]) -> Logits:
        """[len(feeds), vocabulary]: `feed` on several sessions in shared steps, which read each weight once."""
        pairs = list(feeds.items() if isinstance(feeds, Mapping) else feeds)
        if len({session for session, _ in pairs}) < len(pairs):
            raise ValueError("a session can be fed only once in one call")
        checked = [(session, self._checked(session, ids)) for session, ids in pairs]
        waiting = [(session, tokens, session.length + len(tokens)) for session, tokens in checked]
        out = np.empty((len(pairs), self.vocabulary), np.float32)
        done = 0
        while done < len(waiting):
            session, tokens, total = waiting[done]
            if len(tokens) > self._tokens:
                self._step([(session, tokens[: self._tokens], total)], "none")
                waiting[done] = session, tokens[self._tokens :], total
                continue
            end, rows = done + 1, len(tokens)
            while end < len(waiting) and (rows := rows + len(waiting[end][1])) <= self._tokens:
                end += 1
            self._step(waiting[done:end], "last", out[done:end])
            done = end
        return out

    def generate(
        self,
        prompt_or_messages: str | Sequence[Mapping[str, Any]],
        max_tokens: int | None = 256,
        temperature: float = 0.0,
        seed: int | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Sequence[str] = (),
        chat: bool | None = None,
    ) -> Iterator[str]:
        """Yield the answer's text as it comes, up to a stop token, a `stop` string, `max_tokens` or a full context.

        Messages go through the chat template. So does a string, as one user message, if there is a template and `chat`
        is not False.
        """
        from enginecheck.engine.text.generate import stream

        feed, sampler = self.session().feed, Sampler(temperature, top_k, top_p, seed)
        ids = self.tokenizer.prompt_ids(prompt_or_messages, chat=chat)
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

    def _open(self) -> backends.Described:
        if self._backend is None:
            raise RuntimeError("the engine is closed")
        return self._backend

    def _checked(self, session: Session, ids: Ids) -> NDArray[np.int32]:
        if session._engine is not self:
            raise ValueError("the session belongs to another engine")
        tokens = np.asarray(ids)
        if tokens.ndim != 1 or not len(tokens):
            raise ValueError(f"ids must be a flat list of at least one token id, not of shape {tokens.shape}")
        whole = tokens.dtype.kind in "iu" or all(type(token) is int for token in ids)
        if not whole:
            raise ValueError(f"token ids must be whole numbers, not {tokens.dtype}")
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise ValueError(f"token id {outside[0]} is out of range: the vocabulary has 0 to {self.vocabulary - 1}")
        self._require_room(session, len(tokens))
        return tokens.astype(np.int32)

    def _require_room(self, session: Session, count: int) -> None:
        if session.length + count > self.context:
            raise ContextFull(
                f"the context is full: it holds {self.context:,} tokens, and {count:,} more "
                f"do not fit after {session.length:,}"
            )

    def _step(self, parts: Sequence[tuple[Session, NDArray[np.int32], int]], keep: Keep, *outs: Logits) -> None:
        """One step over (session, ids, its length once the whole input is fed), with the kept rows in `outs`."""
        with self._lock:
            backend, segments, row = self._open(), [], 0
            for session, tokens, total in parts:
                self._require_room(session, len(tokens))  # another thread may have fed it meanwhile
                rows = slice(row, row := row + len(tokens))
                backend.array(self._ids)[rows, 0] = tokens
                positions = np.arange(session.length, session.length + len(tokens))
                for buffer, fill in self._positional:
                    backend.array(buffer)[rows] = fill(positions, total)
                segments.append(Segment(session._memory, session.length, len(tokens)))
            backend.step(segments, keep)
            for session, tokens, _ in parts:
                session._length += len(tokens)
            for out, buffer in zip(outs, self._results, strict=False):
                out[:] = backend.array(buffer)[: len(out)]
