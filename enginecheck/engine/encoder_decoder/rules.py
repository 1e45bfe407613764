"""What a generation config does to the logits before a token is chosen, in the order of transformers' `generate`."""

from collections.abc import Sequence

import numpy as np

from enginecheck.engine.calls import Floats
from enginecheck.program.generation import Generation

NEVER = np.float32(-1e30)  # finite, so that a sampler still notices logits that are not


class Rules:
    """For one sequence, which starts with `given` tokens, may grow to `longest`, and is made from `source`."""

    def __init__(self, settings: Generation, given: int, longest: int, source: Sequence[int] = ()) -> None:
        self._settings, self._given, self._longest, self._source = settings, given, longest, list(source)
        self._suppressed = np.array(settings.suppressed, np.intp)
        self.ids: list[int] = []

    def __call__(self, fed: Sequence[int], logits: Floats) -> Floats:
        """The logits that follow the ids so far and then `fed`. They are changed in place."""
        self.ids += fed
        s, ids = self._settings, self.ids
        if s.repetition_penalty != 1:
            seen = np.unique(ids)
            logits[seen] *= np.where(logits[seen] < 0, s.repetition_penalty, 1 / s.repetition_penalty)
        banned = [*_continuations(ids, ids, s.no_repeat), *_continuations(self._source, ids, s.no_copy)]
        banned += (word[-1] for word in s.bad_words if len(word) <= len(ids) and _ends_with(ids, word[:-1]))
        if len(ids) < max(s.min_length, self._given + s.min_new_tokens):
            banned += s.stops
        logits[[token for token in banned if token < len(logits)]] = NEVER
        for forced, length in ((s.forced_first, 1), (s.forced_last, self._longest - 1)):
            if forced and len(ids) == length:
                logits[:] = NEVER
                logits[list(forced)] = 0
        logits[self._suppressed] = NEVER
        if len(ids) == self._given + (self._given == 1 and bool(s.forced_first)):
            logits[list(s.suppressed_first)] = NEVER
        return logits


def _ends_with(ids: list[int], end: Sequence[int]) -> bool:
    return ids[len(ids) - len(end) :] == list(end)


def _continuations(text: list[int], ids: list[int], size: int) -> list[int]:
    """The tokens with which `ids` would end in a run of `size` tokens that `text` has."""
    if not 0 < size <= len(ids) + 1:
        return []
    end = ids[len(ids) - size + 1 :]
    return [text[at + size - 1] for at in range(len(text) - size + 1) if text[at : at + size - 1] == end]


def timestamp_rules(logits: Floats, written: Sequence[int], first: int, stop: int, latest_start: int | None) -> None:
    """Whisper's: a text starts with a time, times come in pairs and never fall, and `first` is the id of time 0."""
    logits[first - 1] = NEVER
    if times := [token for token in written if token >= first]:
        closes = written[-1] >= first and len(written) > 1 and written[-2] < first
        if written[-1] >= first:
            logits[slice(stop) if closes else slice(first, None)] = NEVER
        logits[first : times[-1] + (not closes)] = NEVER
    if not written:
        logits[:first] = NEVER
        if latest_start is not None:
            logits[first + latest_start + 1 :] = NEVER
    peak = logits[first:].max(initial=NEVER)
    if peak > NEVER and peak + np.log(np.exp(logits[first:] - peak).sum()) > logits[:first].max():
        logits[:first] = NEVER  # all times together are likelier than any word
