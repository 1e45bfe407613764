"""Prompt-lookup drafting: a step also computes the tokens that followed an earlier occurrence of the sequence's end.

Each token is still drawn from its own logits, and a row is used only if the draft before it was what was drawn. So a
draft changes how many steps a reply takes, and nothing else.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray

LONGEST = 23  # tokens in a draft, which with the token before them fill whole tiles of the kernels
MARGIN = 1.15  # drafts must promise so many times the speed of a plain step

# About how often the token after a match of up to so many tokens came again, in prose by SmolLM2-360M-Instruct.
_LENGTHS = (1, 2, 3, 5, 8, 15, 32)
_CHANCES = (0.15, 0.4, 0.5, 0.6, 0.65, 0.8, 0.92)
_PRIOR_WEIGHT = 6  # those count as so many trials
_FADING = 0.97  # of a trial's weight, at each later one
_CLASSES = np.searchsorted(_LENGTHS, np.arange(_LENGTHS[-1] + LONGEST)).clip(max=len(_LENGTHS) - 1)

_FIXED_ROWS = 1  # a step of several rows unpacks the weights, which costs about as much as so many rows
_ROW_COST, _LEAST_COST, _MOST_COST = 0.15, 0.04, 0.5  # of a row, in plain steps: at first, and its bounds


class Lookup:
    """The longest earlier match of a sequence's end, and the chance that such a match goes on.

    It learns that chance from every token, drafted or not, so it follows the text and the sampling at no cost in rows.
    """

    def __init__(self, ids: NDArray[np.int32]) -> None:
        self._ids = ids[: -_LENGTHS[-1]]
        self._matched = np.zeros(len(self._ids) + 1, np.int32)  # how many ids before each place equal the last ones
        self._place = self._length = 0  # of the best match: the longest, and of those the latest
        self._hits, self._trials = np.zeros((2, len(_LENGTHS)))
        self.plain_seconds = deque[float](maxlen=5)  # its latest steps alone and with no draft
        for token in ids[len(self._ids) :].tolist():
            self._append(token)

    def add(self, token: int) -> None:
        """Go on with a token that was drawn."""
        if self._length:
            kind = _CLASSES[self._length]
            self._hits[kind] = _FADING * self._hits[kind] + (self._ids[self._place] == token)
            self._trials[kind] = _FADING * self._trials[kind] + 1
        self._append(token)

    def chances(self, most: int) -> list[float]:
        """For each of up to `most` tokens of the draft, the chance that it and all before it will be drawn."""
        if not self._length:
            return []
        each = (self._hits + np.multiply(_CHANCES, _PRIOR_WEIGHT)) / (self._trials + _PRIOR_WEIGHT)
        return list(each[_CLASSES[self._length :][: min(most, LONGEST)]].cumprod().tolist())

    def draft(self, count: int) -> NDArray[np.int32]:
        """What followed the match. Where that reaches the sequence's end, it repeats."""
        return np.resize(self._ids[self._place : self._place + count], count)

    def _append(self, token: int) -> None:
        matched = np.zeros(len(self._ids) + 2, np.int32)
        places = np.flatnonzero(self._ids == token)
        matched[places + 1] = lengths = self._matched[places] + 1
        self._ids, self._matched, self._length = np.append(self._ids, np.int32(token)), matched, 0
        if len(places):
            best = len(places) - 1 - int(lengths[::-1].argmax())
            self._place, self._length = int(places[best]) + 1, min(int(lengths[best]), _LENGTHS[-1])


class StepCosts:
    """What more rows add to a step. That depends on the processor, the formats and the experts, so it is timed."""

    def __init__(self) -> None:
        self._samples = deque([_ROW_COST], maxlen=9)

    def note(self, lookup: Lookup, rows: int, seconds: float) -> None:
        """Take the time of a step that one request had to itself."""
        if rows == 1:
            lookup.plain_seconds.append(seconds)
        elif lookup.plain_seconds and (plain := median(lookup.plain_seconds)):
            self._samples.append((seconds / plain - 1) / (_FIXED_ROWS + rows))

    def counts(self, chances: Sequence[Sequence[float]], room: int) -> list[int]:
        """The length of each request's draft that promises the most tokens a second, with at most `room` in all."""
        row = min(max(median(self._samples), _LEAST_COST), _MOST_COST)

        def cost(rows: int) -> float:
            return 1 + row * (_FIXED_ROWS + rows) * (rows > 1)

        likeliest = sorted((-chance, request) for request, own in enumerate(chances) for chance in own)[:room]
        tokens, taken = float(len(chances)), 0
        best = MARGIN * tokens / cost(len(chances))
        for count, (negated, _) in enumerate(likeliest, 1):
            tokens -= negated
            if (speed := tokens / cost(len(chances) + count)) > best:
                best, taken = speed, count
        counts = [0] * len(chances)
        for _, request in likeliest[:taken]:
            counts[request] += 1
        return counts
