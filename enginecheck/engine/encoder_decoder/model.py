"""An encoder-decoder: its two streams, and its arrays and texts as transformers takes them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from enginecheck.engine.backends.base import Backend
from enginecheck.engine.calls import Floats
from enginecheck.engine.compile.views import Views
from enginecheck.engine.encoder.labels import labels
from enginecheck.engine.encoder.tail import Tail
from enginecheck.engine.encoder.text import TextEncoder
from enginecheck.engine.encoder_decoder.decoder import CrossDecoder, Decoding
from enginecheck.engine.encoder_decoder.rules import Rules
from enginecheck.engine.encoder_decoder.sound import SoundEncoder
from enginecheck.engine.inputs import Row, padded, unpadded
from enginecheck.engine.tokenizing import HasTokenizer
from enginecheck.loader import Checkpoint
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.lowering.units.vision import Pool
from enginecheck.program import Graph
from enginecheck.program.generation import GenerationSettings, usable
from enginecheck.program.task import EMBED, TRANSCRIBE, Task
from enginecheck.refusals.words import listed
from enginecheck.text.errors import TextError

if TYPE_CHECKING:
    from enginecheck.text.codec import Codec

_DECODER_NAMES = ("decoder_input_ids", "decoder_attention_mask")


class EncoderDecoder(HasTokenizer):
    """`plans` are the encoder's and the decoder's. The `forward` of a `bare` one gives hidden states.

    A classifier's decoder ends before its pooling, and `head` does the rest.
    """

    def __init__(
        self,
        task: Task,
        plans: tuple[Plan, Plan],
        weights: Weights,
        checkpoint: Checkpoint,
        settings: GenerationSettings,
        codec: Callable[[], "Codec"],
        backend: str,
        threads: int | None,
        tapped: bool = False,
        bare: bool = False,
    ) -> None:
        (encoder_plan, plan), views, self.settings = plans, Views(weights), settings
        self.task, self.context, self.vocabulary = task, plan.context or 0, plan.steps[0].unit.sizes()["vocabulary"]
        self.config, self.pipeline, self._codec = checkpoint.config or {}, None, codec
        self.problem_type = self.config.get("problem_type")
        self.limit = self.context
        self._bare = bare
        pool = next((step for step in plan.steps if isinstance(step.unit, Pool)), None)
        body = Plan(Graph(pool.input), plan.steps[: plan.steps.index(pool)], plan.context) if pool else plan
        self.labels = labels(checkpoint, plan.graph.output.size()) if pool else ()

        self.encoder: SoundEncoder | TextEncoder
        with ExitStack() as undo:
            self.decoder = CrossDecoder(task, body, views, backend, threads, tapped or self._bare)
            undo.callback(self.decoder.close)
            name = self.backend.name
            if task == TRANSCRIBE:
                self.encoder = SoundEncoder(encoder_plan, views, name, threads)
            else:
                self.encoder = TextEncoder(EMBED, encoder_plan, weights, checkpoint, codec, 0, name, threads)
            undo.callback(self.encoder.close)
            self._head = pool and Tail(plan.graph, pool.output, views, name, threads)
            undo.pop_all()

    @property
    def backend(self) -> Backend:
        """The decoder's. The encoder's is of the same kind."""
        return self.decoder.backend

    def close(self) -> None:
        """Close both streams, once a step that is under way has ended."""
        self.encoder.close()
        self.decoder.close()
        if self._head:
            self._head.backend.close()

    def encode(self, source: Any) -> Floats:
        """The encoder's output for a `Row`, or for a window of [frames, mel bins]."""
        return self.encoder(source) if isinstance(self.encoder, SoundEncoder) else self.encoder.by_token([source])[0]

    def forward(self, **inputs: Any) -> Floats:
        """The first output of the model's class. It is zero at the decoder's padding."""
        given = {name: value for name, value in inputs.items() if value is not None}
        names = ("input_features" if self.task == TRANSCRIBE else "input_ids", "attention_mask", *_DECODER_NAMES)
        if strange := [name for name in given if name not in names]:
            raise TypeError(f"`forward` takes {listed(names, 4)} for this model, and not {listed(strange, 3)}")
        if names[0] not in given:
            raise TypeError(f"`forward` needs {names[0]}")
        fed = {name.removeprefix("decoder_"): given.pop(name) for name in _DECODER_NAMES if name in given}
        sources = self._windows(given["input_features"]) if self.task == TRANSCRIBE else unpadded(given)[0]
        if "input_ids" not in fed:
            if self.config.get("model_type") != "bart":
                raise TypeError("`forward` needs decoder_input_ids; `generate` and `transcribe` make their own")
            fed["input_ids"] = self._shifted(np.asarray(given["input_ids"]))
        try:
            targets, length = unpadded(fed)
        except ValueError as error:
            raise ValueError(f"the decoder's inputs: {error}") from None
        if len(targets) != len(sources):
            raise ValueError(f"{names[0]} has {len(sources)} rows, and decoder_input_ids {len(targets)}")
        if self._head:
            return self._classes(sources, targets)
        decoded = (self.outputs(*pair) for pair in zip(sources, targets, strict=True))
        return padded(targets, length, [each[-1 if self._bare else 0] for each in decoded])

    def outputs(self, source: Any, target: Row) -> list[Floats]:
        """The decoder's output for each token, then any taps."""
        if len(outside := target.ids[(target.ids < 0) | (target.ids >= self.vocabulary)]):
            raise ValueError(f"token id {outside[0]} is out of range: the vocabulary has 0 to {self.vocabulary - 1}")
        return self.decoder.feed(self.decoder.begin(self.encode(source), target.start), target.ids, "all")

    def head(self, rows: Floats) -> Floats:
        """A classifier's logits for some of the decoder's rows."""
        head = self._head
        assert head
        return self.decoder.locked(lambda _: head(rows))

    def pooled(self, rows: Sequence[Row]) -> Floats:
        """[sequences, labels], for a classifier."""
        return self._classes(rows, [row._replace(ids=self._shifted(row.ids[None])[0]) for row in rows])

    def _classes(self, sources: Sequence[Row], targets: Sequence[Row]) -> Floats:
        eos, rows = self.config.get("eos_token_id", 2), [np.empty((0, len(self.labels)), np.float32)]
        for number, (source, target) in enumerate(zip(sources, targets, strict=True)):
            ends = np.flatnonzero(source.ids == eos) + source.start - target.start
            if not len(ends) or not 0 <= ends[-1] < len(target.ids):
                raise ValueError(f"row {number} has no EOS token ({eos}), at which this model classifies")
            rows.append(self.head(self.outputs(source, target._replace(ids=target.ids[: ends[-1] + 1]))[0][-1:]))
        return np.concatenate(rows)

    def _shifted(self, ids: Any) -> Any:
        """What BART's decoder is fed by default: the input, after the start token."""
        return np.pad(ids, ((0, 0), (1, 0)), constant_values=self.config.get("decoder_start_token_id", 2))[:, :-1]

    def _windows(self, features: Any) -> Any:
        assert isinstance(self.encoder, SoundEncoder)
        array, (frames, bins) = np.asarray(features), self.encoder.features
        if array.shape[1:] != (bins, frames) or not len(array) or array.dtype.kind != "f":
            found = f"{array.dtype} of {list(array.shape)}"
            raise ValueError(f"input_features must be floats of [batch, {bins}, {frames}], not {found}")
        return array.astype(np.float32).swapaxes(1, 2)

    def generate(
        self,
        prompt: str | Sequence[Mapping[str, Any]],
        chat: bool | None,
        sampler: Callable[[Floats], int],
        max_tokens: int | None,
        stop: Sequence[str] | None,
    ) -> Iterator[str]:
        """The text that the decoder writes for a text. Whatever is wrong raises before the first piece is asked for."""
        from enginecheck.engine.decoder.generate import stream

        codec, settings = self.tokenizer, usable(self.settings.generation)
        if not isinstance(prompt, str) and codec.chat_template is None:
            raise TextError("an encoder-decoder takes one text, and this one has no chat template for messages")
        ids = np.array(codec.prompt_ids(prompt, chat=chat, room=self.encoder.context), np.int64)
        if not 0 < len(ids) <= self.encoder.context:
            raise TextError(f"the input has {len(ids):,} tokens, and the context takes 1 to {self.encoder.context:,}")
        longest = min(max_tokens, self.context) + 1 if isinstance(max_tokens, int) else self.context + 1
        rules, decodings = Rules(settings, 1, longest, ids.tolist()), list[Decoding]()

        def feed(unfed: Sequence[int]) -> Floats:
            if not decodings:
                decodings.append(self.decoder.begin(self.encode(Row(ids, 0 * ids))))
            return rules(unfed, self.decoder.feed(decodings[0], unfed)[0][0])

        return stream(codec, feed, [settings.start], sampler, max_tokens=max_tokens, room=self.context, stop=stop)
