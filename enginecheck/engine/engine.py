"""A loaded model: the public interface, over a decoder or an encoder."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

from numpy.typing import ArrayLike

from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.sampling import Sampler
from enginecheck.engine.decoder.session import ContextFull, Ids, Logits, Session
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.program.task import CLASSIFY_IMAGES, EMBED_IMAGES, GENERATE
from enginecheck.refusals import Report

if TYPE_CHECKING:
    from enginecheck.engine.encoder.encoder import Encoder
    from enginecheck.engine.encoder.pointers import LoadedBlock
    from enginecheck.engine.encoder.preprocessing import Picture
    from enginecheck.text.codec import Codec

__all__ = ["ContextFull", "Engine", "Ids", "Logits", "Session", "wrap_encoder"]

# For each task, what the model is and the calls that fit it.
_USAGE = {
    GENERATE: ("a language model", "`generate`, `logits` or `session`"),
    EMBED_IMAGES: ("a vision model with no classifier", "`encode`"),
    CLASSIFY_IMAGES: ("a vision model", "`classify` or `encode`"),
}


class Engine:
    """Made by `load`. It serves any number of sessions and threads, one step at a time.

    `task` says what the model is for: "generate", "embed" or "classify". A call for another task raises TypeError.
    The constructor makes a language model's engine.
    """

    labels: Sequence[str] = ()  # a classifier's names for its classes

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
        self._set_model(Decoder(plan, weights, codec, backend, threads, tapped), report)

    def _set_model(self, model: "Decoder | Encoder", report: Report | Callable[[], Report]) -> None:
        self._model, self._report = model, report
        self.task: str = model.task.name
        self.context = model.context
        self.vocabulary = model.vocabulary if isinstance(model, Decoder) else None
        self.labels = () if isinstance(model, Decoder) else model.labels
        self.backend, self.detail, self.fallbacks = model.backend.name, model.backend.detail, model.backend.fallbacks

    def __reduce__(self) -> NoReturn:
        raise TypeError("an engine cannot be copied or pickled: share it between threads, or load it in each process")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the backend's threads, and let go of the weights. It waits for a step that is under way."""
        self._model.close()

    @property
    def report(self) -> Report:
        """The verdict that admitted the model, with its warnings. Reading it first parses the tokenizer."""
        return self._report() if callable(self._report) else self._report

    @property
    def blocks(self) -> "Sequence[LoadedBlock]":
        """The addresses of the weights of each ViT block. A language model has none."""
        return () if isinstance(self._model, Decoder) else self._model.blocks

    @property
    def tokenizer(self) -> "Codec":
        """The checkpoint's tokenizer, chat template and stop tokens. Raises TextError if it has no usable one."""
        return self._decoder("tokenizer").tokenizer

    @tokenizer.setter
    def tokenizer(self, codec: "Codec") -> None:
        self._decoder("tokenizer").tokenizer = codec

    def session(self) -> Session:
        """A new, empty sequence."""
        return Session(self)

    def logits(self, ids: Ids) -> Logits:
        """[len(ids), vocabulary]: the logits at each position of a new sequence."""
        return self._decoder("logits").outputs(ids)[0]

    def outputs(self, ids: Ids) -> list[Logits]:
        """As `logits`, followed by the residual stream after each unit if the engine was made with `tapped`."""
        return self._decoder("outputs").outputs(ids)

    def feed_many(self, feeds: Sequence[tuple[Session, Ids]] | Mapping[Session, Ids]) -> Logits:
        """[len(feeds), vocabulary]: `feed` on several sessions in shared steps, which read each weight once."""
        return self._decoder("feed_many").feed_many(list(feeds.items() if isinstance(feeds, Mapping) else feeds))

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
        from enginecheck.engine.decoder.generate import stream

        self._decoder("generate")
        feed, sampler = self.session().feed, Sampler(0.0 if temperature is None else temperature, top_k, top_p, seed)
        ids = self.tokenizer.prompt_ids(prompt_or_messages, chat=chat, room=self.context)
        return stream(self.tokenizer, feed, ids, sampler, max_tokens=max_tokens, room=self.context, stop=stop)

    def encode(self, pixels: ArrayLike) -> Logits:
        """A vision model's last hidden state, [batch, tokens, hidden], for pixels of [batch, channels, h, w]."""
        return self._encoder("encode").encode(pixels)

    def classify(self, pixels: ArrayLike) -> Logits:
        """A vision model's class logits, [batch, labels]."""
        if (logits := self._encoder("classify").classify(pixels)) is None:
            raise self._wrong_call("classify")
        return logits

    def preprocess(self, image: "Picture") -> Logits:
        """An image file or a PIL image as the pixels that a vision model takes: [1, channels, h, w]."""
        return self._encoder("preprocess").preprocess(image)

    def _decoder(self, call: str) -> Decoder:
        if not isinstance(self._model, Decoder):
            raise self._wrong_call(call)
        return self._model

    def _encoder(self, call: str) -> "Encoder":
        if isinstance(self._model, Decoder):
            raise self._wrong_call(call)
        return self._model

    def _wrong_call(self, call: str) -> TypeError:
        what, fitting = _USAGE[self._model.task]
        return TypeError(f"`{call}` does not apply to {what}, whose task is {self.task!r}: use {fitting}")


def wrap_encoder(encoder: "Encoder", report: Report) -> Engine:
    """An encoder's engine. It has every attribute that the constructor gives a decoder's."""
    engine = Engine.__new__(Engine)
    engine._set_model(encoder, report)
    return engine
