"""A loaded model: the public interface, over a decoder or an encoder."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

from numpy.typing import ArrayLike

from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.sampling import Sampler
from enginecheck.engine.decoder.session import ContextFull, Ids, Logits, Session
from enginecheck.engine.serving.defaults import CheckpointDefaults
from enginecheck.engine.serving.limits import Stats, checked_limits
from enginecheck.engine.serving.scheduler import Scheduler
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.program.task import (
    ANSWER,
    CLASSIFY,
    CLASSIFY_DECODED,
    CLASSIFY_IMAGES,
    EMBED,
    EMBED_IMAGES,
    FILL,
    GENERATE,
    TAG,
    TEXT_TO_TEXT,
    TRANSCRIBE,
    Task,
)
from enginecheck.refusals import Report

if TYPE_CHECKING:
    from enginecheck.engine.encoder.encoder import Encoder
    from enginecheck.engine.encoder.pointers import LoadedBlock
    from enginecheck.engine.encoder.preprocessing import Picture
    from enginecheck.engine.encoder.tasks import Answer, Candidate, Tag
    from enginecheck.engine.encoder.text import TextEncoder
    from enginecheck.engine.encoder_decoder.audio import Audio
    from enginecheck.engine.encoder_decoder.model import EncoderDecoder
    from enginecheck.engine.serving.results import Completion
    from enginecheck.engine.serving.stream import Stream
    from enginecheck.engine.vision.vision import Vision
    from enginecheck.text.codec import Codec

__all__ = ["ContextFull", "Engine", "Ids", "Logits", "Session", "headless", "with_embedder", "within", "wrap_encoder"]

Prompt = str | Sequence[Mapping[str, Any]] | Ids

# For each task, what the model is and the calls that fit it.
_USAGE = {
    GENERATE: ("a language model", "`generate`, `complete`, `logits` or `session`"),
    EMBED: ("an embedding model", "`embed` or `forward`"),
    CLASSIFY: ("a text classifier", "`classify` or `forward`"),
    TAG: ("a token classifier", "`tag` or `forward`"),
    FILL: ("a masked language model", "`fill` or `forward`"),
    ANSWER: ("a question-answering model", "`answer` or `forward`"),
    TEXT_TO_TEXT: ("an encoder-decoder", "`generate` or `forward`"),
    CLASSIFY_DECODED: ("a text classifier", "`classify` or `forward`"),
    TRANSCRIBE: ("a speech model", "`transcribe` or `forward`"),
    EMBED_IMAGES: ("a vision model with no classifier", "`encode`"),
    CLASSIFY_IMAGES: ("a vision model", "`classify` or `encode`"),
}


class Engine:
    """Made by `load`. It serves any number of sessions and threads, one step at a time.

    `task` says what the model is for: "generate", "embed", "classify", "tag", "fill", "answer" or "transcribe". A call
    for another task raises TypeError. The constructor makes a language model's engine.
    """

    labels: Sequence[str] = ()  # a classifier's names for its classes
    _headless = False  # its class has no head, although a tied one lets it generate
    problem_type: str | None = None  # a text classifier's, such as "multi_label_classification"

    def __init__(
        self,
        plan: Plan,
        weights: Weights,
        report: Report | Callable[[], Report],
        codec: Callable[[], "Codec"],
        backend: str = "auto",
        threads: int | None = None,
        tapped: bool = False,
        vision: "Vision | str" = "it has no vision tower",
        defaults: Callable[[], CheckpointDefaults] = CheckpointDefaults,
    ) -> None:
        self._defaults = defaults
        self._set_model(Decoder(plan, weights, codec, backend, threads, tapped, vision), report)

    def _set_model(
        self, model: "Decoder | Encoder | TextEncoder | EncoderDecoder", report: Report | Callable[[], Report]
    ) -> None:
        self._model, self._report = model, report
        self._scheduler = Scheduler(model) if isinstance(model, Decoder) else None
        self._embedder: TextEncoder | None = None  # of a language model that also embeds
        self.task: str = model.task.name
        self.tasks: tuple[str, ...] = (self.task,)  # a language model may both generate and embed
        self.problem_type = getattr(model, "problem_type", None)
        self.context = model.context
        self.vocabulary = getattr(model, "vocabulary", None)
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
        if self._scheduler:
            self._scheduler.close()
        if self._embedder:
            self._embedder.close()

    @property
    def report(self) -> Report:
        """The verdict that admitted the model, with its warnings. Reading it first parses the tokenizer."""
        return self._report() if callable(self._report) else self._report

    @property
    def blocks(self) -> "Sequence[LoadedBlock]":
        """The addresses of the weights of each ViT block. A model of text has none."""
        return getattr(self._model, "blocks", ())

    @property
    def tokenizer(self) -> "Codec":
        """The checkpoint's tokenizer, chat template and stop tokens. Raises TextError if it has no usable one."""
        return self._of_text().tokenizer

    @tokenizer.setter
    def tokenizer(self, codec: "Codec") -> None:
        for model in (self._of_text(), *filter(None, [self._embedder])):
            model.tokenizer = codec

    def forward(self, **inputs: Any) -> Logits:
        """The first output of the model's class in transformers, for its processor's arrays. Padding gets zeros."""
        if isinstance(self._model, Decoder) and (not self._embedder or inputs.get("pixel_values") is not None):
            return self._model.forward(inputs, hidden=bool(self._embedder) or self._headless)
        return cast("Encoder | TextEncoder", self._embedder or self._model).forward(**inputs)

    def embed(self, texts: str | Iterable[str], *, prompt: str | None = None, prompt_name: str | None = None) -> Logits:
        """[len(texts), size], as sentence-transformers gives: after a prompt, and cut to the model's length limit."""
        from enginecheck.engine.encoder import tasks

        return tasks.embed(self._embedder or self._text_encoder("embed", EMBED), texts, prompt, prompt_name)

    def embedding_lengths(self, texts: str | Iterable[str]) -> list[int]:
        """The tokens that `embed` makes of each text. Raises ContextFull for a text that it would cut short."""
        from enginecheck.engine.encoder import tasks

        return tasks.embedding_lengths(self._embedder or self._text_encoder("embedding_lengths", EMBED), texts)

    def tag(self, text: str) -> "list[Tag]":
        """The likeliest class of each token of a text."""
        from enginecheck.engine.encoder import tasks

        return tasks.tag(self._text_encoder("tag", TAG), text)

    def fill(self, text: str, top_k: int = 5) -> "list[list[Candidate]]":
        """For each mask token in a text, the likeliest tokens."""
        from enginecheck.engine.encoder import tasks

        return tasks.fill(self._text_encoder("fill", FILL), text, top_k)

    def answer(self, question: str, passage: str) -> "Answer":
        """The span of the passage that best answers the question."""
        from enginecheck.engine.encoder import tasks

        return tasks.answer(self._text_encoder("answer", ANSWER), question, passage)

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
        images: Sequence[Any] = (),
    ) -> Iterator[str]:
        """Yield the answer's text as it comes, up to a stop token, a `stop` string, `max_tokens` or a full context.

        Messages go through the chat template. So does a string, as one user message, if there is a template and `chat`
        is not False. Pictures are image parts of the messages, or `images` that go before the string.
        """
        from enginecheck.engine.serving.intake import generate_text
        from enginecheck.engine.serving.settings import RequestSettings

        if self._model.task == TEXT_TO_TEXT:
            sampler = Sampler(0.0 if temperature is None else temperature, top_k, top_p, seed)
            if len(images):
                raise ValueError("the model cannot take a picture: it has no vision tower")
            return cast("EncoderDecoder", self._model).generate(prompt_or_messages, chat, sampler, max_tokens, stop)
        sampling: dict[str, Any] = {"temperature": temperature, "seed": seed, "top_k": top_k, "top_p": top_p}
        settings = RequestSettings(max_tokens=max_tokens, stop=stop, chat=chat, images=images, **sampling)
        return generate_text(self._decoder("generate"), self._serving("generate"), prompt_or_messages, settings)

    def stream(self, prompt: Prompt, **settings: Any) -> "Stream":
        """Start a reply to messages, a text or token ids, and give its events, for `for` or `async for`.

        The keywords are the fields of `RequestSettings`. A bad one raises here, and so does Busy. Concurrent requests
        share steps, and reuse the caches of earlier ones that began alike.
        """
        from enginecheck.engine.serving.intake import start_stream
        from enginecheck.engine.serving.settings import request_settings

        decoder, scheduler = self._decoder("stream"), self._serving("stream")
        return start_stream(decoder, scheduler, prompt, request_settings(settings), self._defaults)

    def complete(self, prompt: Prompt, **settings: Any) -> "Completion":
        """The whole reply that `stream` gives in events."""
        self._serving("complete")
        with self.stream(prompt, **settings) as events:
            return events.result()

    async def acomplete(self, prompt: Prompt, **settings: Any) -> "Completion":
        """`complete` under asyncio. Cancelling the task cancels the request."""
        import asyncio

        self._serving("acomplete")
        with await asyncio.to_thread(self.stream, prompt, **settings) as events:
            return await events

    def set_limits(
        self, *, memory: int | str | None = None, running: int = 32, waiting: int = 256, prefixes: int = 64
    ) -> None:
        """Set all four limits on requests.

        At most `running` requests share steps, while their caches fit into `memory`. Another `waiting` are queued, and
        the next raises Busy. The prefix cache keeps up to `prefixes` sequences in the memory that is left. With no
        `memory`, requests get one full context or 2 GiB, whichever is more, and the prefix cache 1 GiB of it; less if
        `load` was given a `memory` that leaves less.
        """
        self._serving("set_limits").set_limits(checked_limits(memory, running, waiting, prefixes))

    def stats(self) -> Stats:
        """The requests that run and that wait, and the bytes in their caches and in the prefix cache."""
        return self._serving("stats").stats()

    def transcribe(
        self,
        audio: "Audio",
        *,
        sampling_rate: float | None = None,
        language: str | None = None,
        translate: bool = False,
    ) -> Iterator[str]:
        """Yield the text of a sound of any length, window by window. With `translate`, it is in English.

        `audio` is a file, its bytes, or an array of samples at `sampling_rate`, by default the model's. The `language`
        is a code or an English name; without one it is detected.
        """
        if self._model.task != TRANSCRIBE:
            raise self._wrong_call("transcribe")
        from enginecheck.engine.encoder_decoder.transcription import transcribe

        return transcribe(cast("EncoderDecoder", self._model), audio, sampling_rate, language, translate)

    def encode(self, pixels: ArrayLike) -> Logits:
        """A vision model's last hidden state, [batch, tokens, hidden], for pixels of [batch, channels, h, w]."""
        return self._encoder("encode").encode(pixels)

    def classify(self, pixels: "ArrayLike | Iterable[str | Sequence[str]]") -> Logits:
        """Class logits, [batch, labels]: for a vision model's pixels, or for a list of texts or of pairs of texts."""
        if self._model.task.input == "text":
            from enginecheck.engine.encoder import tasks

            return tasks.classify(self._text_encoder("classify", CLASSIFY), pixels)
        if (logits := self._encoder("classify").classify(cast(ArrayLike, pixels))) is None:
            raise self._wrong_call("classify")
        return logits

    def preprocess(self, image: "Picture") -> Logits:
        """An image file or a PIL image as the pixels that a vision model takes: [1, channels, h, w]."""
        return self._encoder("preprocess").preprocess(image)

    def _decoder(self, call: str) -> Decoder:
        if not isinstance(self._model, Decoder):
            raise self._wrong_call(call)
        return self._model

    def _serving(self, call: str) -> Scheduler:
        if not self._scheduler:
            raise self._wrong_call(call)
        return self._scheduler

    def _encoder(self, call: str) -> "Encoder":
        if self._model.task.input != "images":
            raise self._wrong_call(call)
        return cast("Encoder", self._model)

    def _text_encoder(self, call: str, task: Task) -> "TextEncoder":
        if self._model.task[:2] != task[:2]:  # an encoder-decoder classifies through the same methods
            raise self._wrong_call(call)
        return cast("TextEncoder", self._model)

    def _of_text(self) -> "Decoder | TextEncoder":
        if self._model.task.input == "images":
            raise self._wrong_call("tokenizer")
        return cast("Decoder | TextEncoder", self._model)

    def _wrong_call(self, call: str) -> TypeError:
        what, fitting = _USAGE[self._model.task]
        return TypeError(f"`{call}` does not apply to {what}, whose task is {self.task!r}: use {fitting}")


def wrap_encoder(encoder: "Encoder | TextEncoder | EncoderDecoder", report: Report | Callable[[], Report]) -> Engine:
    """An encoder's engine. It has every attribute that the constructor gives a decoder's."""
    engine = Engine.__new__(Engine)
    engine._set_model(encoder, report)
    return engine


def headless(engine: Engine) -> Engine:
    """A language model's engine, whose `forward` now gives hidden states."""
    engine._headless = True
    return engine


def within(engine: Engine, spare: int) -> Engine:
    """A language model's engine, whose requests by default take no more than `spare` bytes, or one full context."""
    scheduler = engine._serving("within")
    scheduler.spare = min(scheduler.spare, spare)
    return engine


def with_embedder(engine: Engine, embedder: "TextEncoder") -> Engine:
    """A language model's engine, which now embeds as well. That is its task if sentence-transformers saved it."""
    engine._embedder, engine.tasks = embedder, (engine.task, embedder.task.name)
    if embedder.pipeline:
        engine.task = embedder.task.name
    return engine
