"""Speech to text. A long sound is decoded window by window, and the model's timestamps say where the next starts."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np

from enginecheck.engine.calls import Floats
from enginecheck.engine.decoder.sampling import Sampler
from enginecheck.engine.encoder_decoder.audio import Audio, log_mel, samples
from enginecheck.engine.encoder_decoder.decoder import Decoding
from enginecheck.engine.encoder_decoder.languages import CODES
from enginecheck.engine.encoder_decoder.model import EncoderDecoder
from enginecheck.engine.encoder_decoder.rules import Rules, timestamp_rules
from enginecheck.engine.encoder_decoder.sound import SoundEncoder
from enginecheck.program.generation import usable
from enginecheck.refusals.words import listed

_DETECT = -1  # in a prompt, for the language's token


def transcribe(
    model: EncoderDecoder, audio: Audio, sampling_rate: float | None, language: str | None, translate: bool
) -> Iterator[str]:
    """The text of each window. Whatever is wrong raises before the first is asked for."""
    assert isinstance(model.encoder, SoundEncoder)
    codec, framing, (frames, bins) = model.tokenizer, usable(model.settings.framing), map(int, model.encoder.features)
    features = log_mel(samples(audio, framing.rate, sampling_rate), framing, frames, bins)
    transcription, text = Transcription(model, features, frames, language, translate), codec.decoder()

    def pieces() -> Iterator[str]:
        for ids in transcription.windows():
            yield "".join(text.add(token) for token in ids if token < transcription.first_time)
        yield text.finish()

    return filter(None, pieces())


class Transcription:
    """Of `features`, in windows of so many `frames`."""

    def __init__(
        self, model: EncoderDecoder, features: Floats, frames: int, language: str | None, translate: bool
    ) -> None:
        self._model, self._features, self._frames = model, features, frames
        self._settings, self._speech = usable(model.settings.generation), usable(model.settings.speech)
        mark = self._speech.no_timestamps
        self.first_time = model.vocabulary if mark is None else mark + 1
        self._timed = self._speech.timestamps or len(features) > frames
        if self._timed and (mark is None or not self._settings.stops):
            raise ValueError(
                "a sound that is longer than one window needs timestamps, and the generation config lacks"
                " no_timestamps_token_id or eos_token_id"
            )
        self._prompt = self._first_tokens(language, "translate" if translate else None)
        if len(self._prompt) >= model.context:
            raise ValueError(f"the context of {model.context} tokens leaves no room for text")

    def _first_tokens(self, language: str | None, task: str | None) -> list[int]:
        speech = self._speech
        if language is not None and not isinstance(language, str):
            raise ValueError(f'the language must be a code or a name, such as "fr" or "french", not {language!r:.60}')
        if language and not speech.languages and language.lower() in ("en", "english"):
            language = None
        language, task = language or speech.language, task or speech.task
        ids = [] if language or task else list(speech.forced)
        if language:
            name = language.strip().lower()
            ids = [_token("language", name if name[:2] == "<|" else f"<|{CODES.get(name, name)}|>", speech.languages)]
        elif speech.languages and (not ids or ids[0] is None):
            ids[:1] = [_DETECT]
        if task or (language and speech.tasks):
            ids.append(_token("task", task or "transcribe", speech.tasks))
        ids = ids[:-1] if ids[-1:] == [speech.no_timestamps] else ids
        ids += [] if self._timed else [speech.no_timestamps]
        return [self._settings.start, *(token for token in ids if token is not None)]

    def windows(self) -> Iterator[list[int]]:
        """The ids that are kept of each window, with the timestamps."""
        model, frames, seek = self._model, self._frames, 0
        stride = frames // model.encoder.context  # the frames from one timestamp to the next
        while seek < len(self._features):
            window = self._features[seek : seek + frames]
            ids = self._decode(model.decoder.begin(model.encode(np.pad(window, ((0, frames - len(window)), (0, 0))))))
            timed, advance = [token >= self.first_time for token in ids], len(window)
            ends = [at for at, pair in enumerate(pairwise(timed)) if all(pair)]
            if ends and timed[-2:] != [False, True]:  # what follows the last whole segment is heard again
                advance = (ids[ends[-1]] - self.first_time) * stride or advance
                ids = ids[: ends[-1] + 2]
            seek += advance
            yield ids

    def _decode(self, decoding: Decoding) -> list[int]:
        decoder, speech, stops, greedy = self._model.decoder, self._speech, self._settings.stops, Sampler()
        if _DETECT in self._prompt:  # once, in the first window
            known = sorted(speech.languages.values())
            self._prompt[1] = known[greedy(decoder.feed(decoding, self._prompt[:1])[0][0][known])]
        given = len(self._prompt)
        longest = min(given + (speech.max_new_tokens or speech.max_length or decoder.context), decoder.context)
        rules, written = Rules(self._settings, given, longest), list[int]()
        rules.ids += self._prompt[: decoding.memory.length]
        unfed = self._prompt[decoding.memory.length :]
        while given + len(written) < longest:
            logits = rules(unfed, decoder.feed(decoding, unfed)[0][0])
            if self._timed:
                timestamp_rules(logits, written, self.first_time, stops[0], speech.latest_start)
            if (token := greedy(logits)) in stops:
                break
            written += (unfed := [token])
        return written


def _token(what: str, name: str, known: Mapping[str, int]) -> int:
    if not known:
        raise ValueError(f"the model takes no {what}: its generation config lists none, as for one of English alone")
    if name not in known:
        names = [each.strip("<|>") for each in known]
        raise ValueError(f"the model has no {what} {name.strip('<|>')[:40]!r}; it has {listed(sorted(names), 12)}")
    return known[name]
