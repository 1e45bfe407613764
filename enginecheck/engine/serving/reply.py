"""One reply: it is handed logits, draws a token, and says what that adds and whether it is the last."""

from collections.abc import Collection
from numbers import Integral

import numpy as np

from enginecheck.engine.decoder.generate import StopStrings
from enginecheck.engine.decoder.sampling import Penalties, Sampler, highest
from enginecheck.engine.decoder.session import Logits
from enginecheck.engine.serving.results import FinishReason, StreamEvent, TokenLogprob, Usage
from enginecheck.engine.serving.settings import RequestSettings
from enginecheck.text.codec import Codec
from enginecheck.text.replies.parts import Delta
from enginecheck.text.replies.reader import ReplyReader


class ReplyState:
    """The reply to the prompt `ids`, of at most `most` tokens. With no tokenizer it has no text."""

    def __init__(
        self,
        settings: RequestSettings,
        ids: list[int],
        most: int,
        vocabulary: int,
        codec: Codec | None,
        stop_ids: Collection[int],
        reader: ReplyReader | None,
    ) -> None:
        s, top = settings, settings.logprobs
        if top is not None and (isinstance(top, bool) or not isinstance(top, Integral) or not 0 <= top <= vocabulary):
            raise ValueError(f"logprobs must be a whole number from 0 to {vocabulary:,}, not {top!r}")
        self._sampler = Sampler(0.0 if s.temperature is None else s.temperature, s.top_k, s.top_p, s.seed, s.min_p)
        self._penalties = Penalties(
            vocabulary, ids, s.repetition_penalty, s.presence_penalty, s.frequency_penalty, s.logit_bias
        )
        self._stops, self._stop_ids = StopStrings(s.stop), () if s.ignore_eos else stop_ids
        self._codec, self._reader, self._top = codec, reader, top
        self.prompt_tokens, self.most, self.cached_tokens = len(ids), most, 0
        self._count, self._called = 0, False

    def add(self, logits: Logits) -> StreamEvent:
        """Draw the next token."""
        token = self._sampler(self._penalties.applied(logits), self._reader.allowed() if self._reader else None)
        self._penalties.add(token)
        self._count += 1
        logprobs = () if self._top is None else (self._logprob(logits, token, self._top),)
        if token in self._stop_ids:
            return self._last(Delta(), "stop", (token,), logprobs)
        part = self._reader.add(token) if self._reader else Delta()
        part = Delta(self._stops.add(part.text), part.reasoning, part.tool_calls)
        if self._stops.found or self._count == self.most:
            return self._last(part, "length", (token,), logprobs)
        self._called |= bool(part.tool_calls)
        return StreamEvent(*part, (token,), logprobs)

    def ended(self, reason: FinishReason) -> StreamEvent:
        """The last event of a reply that gets no more logits."""
        return StreamEvent(finish_reason=reason, usage=Usage(self.prompt_tokens, self._count, self.cached_tokens))

    def _last(
        self, part: Delta, reason: FinishReason, ids: tuple[int, ...], logprobs: tuple[TokenLogprob, ...]
    ) -> StreamEvent:
        held = self._reader.finish() if self._reader and not self._stops.found else Delta()
        text = part.text + self._stops.add(held.text) + self._stops.finish()
        calls = (*part.tool_calls, *held.tool_calls)
        if reason == "stop" or self._stops.found:
            reason = "tool_calls" if self._called or calls else "stop"
        return StreamEvent(
            text, part.reasoning + held.reasoning, calls, ids, logprobs, reason, self.ended(reason).usage
        )

    def _logprob(self, logits: Logits, token: int, count: int) -> TokenLogprob:
        shifted = logits - logits.max()
        total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))

        def entry(token: int, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
            piece = self._codec.lexicon.piece(token) if self._codec else b""
            return TokenLogprob(token, piece.decode(errors="replace"), piece, float(shifted[token]) - total, top)

        if not count:
            return entry(token)
        best = highest(logits, count)
        best = best[np.argsort(-logits[best], kind="stable")[:count]]
        return entry(token, tuple(map(entry, best.tolist())))
