"""Choosing the next token from logits."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

_HUGE = 1e37  # sums of a few such are finite in float32


class Sampler:
    """Greedy at temperature 0; otherwise draws from what top-k, top-p and min-p leave of the tempered distribution.

    A sampler has its own random generator, so equal seeds give equal draws whatever else runs.
    """

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        min_p: float | None = None,
    ) -> None:
        if not (_is(temperature, Real) and 0 <= temperature < math.inf):
            raise ValueError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
        if top_k is not None and not (_is(top_k, Integral) and top_k >= 1):
            raise ValueError(f"top_k must be a whole number, 1 or more, not {top_k!r}")
        if top_p is not None and not (_is(top_p, Real) and 0 < top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not (_is(seed, Integral) and seed >= 0):
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}")
        if min_p is not None and not (_is(min_p, Real) and 0 <= min_p <= 1):
            raise ValueError(f"min_p must be from 0 to 1, not {min_p!r}")
        self.temperature, self.top_k, self.top_p, self.min_p = float(temperature), top_k, top_p, min_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32], allowed: NDArray[np.bool_] | None = None) -> int:
        """The id of the next token, of those that are `allowed`."""
        if allowed is not None:
            _likeliest(logits)
            if not len(some := np.flatnonzero(allowed)):
                raise ValueError("no token is allowed to come next")
            return int(some[self(logits[some])])
        ids, weights = self.candidates(logits)
        if len(ids) == 1:
            return int(ids[0])
        edges = np.cumsum(weights)
        return int(ids[np.searchsorted(edges, self._random.random() * edges[-1], side="right")])

    def candidates(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The ids that may be drawn, in rising order, and weights in proportion to their chances."""
        logits = np.asarray(logits)
        best = _likeliest(logits)
        if self.temperature == 0:
            return np.array([best]), np.ones(1)
        if self.top_k is not None and self.top_k < logits.size:
            ids = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])  # ties all stay
            weights = logits[ids].astype(np.float64)
        else:
            ids, weights = np.arange(logits.size), logits.astype(np.float64)
        with np.errstate(over="ignore", under="ignore"):
            weights -= logits[best]
            weights /= self.temperature
            np.exp(weights, out=weights)
        if self.top_p is not None and self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            ids, weights = ids[kept], weights[kept]
        if self.min_p:
            kept = np.flatnonzero(weights >= self.min_p)  # the likeliest token's weight is 1
            ids, weights = ids[kept], weights[kept]
        return ids, weights


class Penalties:
    """Changes to the logits before a draw, in this order.

    - `bias` is added; -inf bans a token.
    - `repetition` divides the logit of a token of the prompt or the reply, or multiplies it if it is negative.
    - `presence` is taken from a token of the reply, and `frequency` once for each time that it came.
    """

    def __init__(
        self,
        vocabulary: int,
        prompt: Iterable[int],
        repetition: float | None = None,
        presence: float | None = None,
        frequency: float | None = None,
        bias: Mapping[int, float] | None = None,
    ) -> None:
        if repetition is not None and not (_is(repetition, Real) and 0 < repetition < _HUGE):
            raise ValueError(f"repetition_penalty must be a finite number above 0, not {repetition!r}")
        for name, value in (("presence_penalty", presence), ("frequency_penalty", frequency)):
            if value is not None and not (_is(value, Real) and abs(value) < _HUGE):
                raise ValueError(f"{name} must be a finite number, not {value!r}")
        if not isinstance(bias := {} if bias is None else bias, Mapping):
            raise ValueError(f"logit_bias must map token ids to numbers, not be a {type(bias).__name__}")
        for token, value in bias.items():
            if not (_is(token, Integral) and 0 <= token < vocabulary):
                raise ValueError(f"logit_bias names {token!r}, and the vocabulary has the ids 0 to {vocabulary - 1}")
            if not (_is(value, Real) and (abs(value) < _HUGE or value == -math.inf)):
                raise ValueError(f"logit_bias for {token} must be a finite number or -inf, not {value!r}")
        self._repetition, self._presence, self._frequency = repetition or 1.0, presence or 0.0, frequency or 0.0
        self._biased, self._bias = np.array(list(bias), np.intp), np.array(list(bias.values()), np.float64)
        self._prompt = np.unique(
            np.array([each for each in prompt if each < vocabulary] if repetition else [], np.intp)
        )
        self._counts = Counter[int]()
        self._off = not bias and (self._repetition, self._presence, self._frequency) == (1, 0, 0)

    def add(self, token: int) -> None:
        """Count a token of the reply."""
        self._counts[token] += 1

    def applied(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The changed logits, which stay finite. Those given are left as they are."""
        if self._off:
            return logits
        _likeliest(logits)
        drawn, counts = (np.fromiter(each, np.intp) for each in (self._counts, self._counts.values()))
        out = logits.copy()
        with np.errstate(over="ignore"):
            out[self._biased] = (out[self._biased] + self._bias).clip(-_HUGE, _HUGE)
            seen = np.concatenate((self._prompt, drawn))
            old = out[seen].astype(np.float64)
            out[seen] = np.where(old < 0, old * self._repetition, old / self._repetition).clip(-_HUGE, _HUGE)
            out[drawn] = (out[drawn] - self._presence - self._frequency * counts).clip(-_HUGE, _HUGE)
        return out


def _likeliest(logits: NDArray[np.float32]) -> np.intp:
    """Raises ValueError unless the logits are one row of finite values."""
    if logits.ndim != 1 or not logits.size:
        raise ValueError(f"logits must be one row with a value for each token, not of shape {logits.shape}")
    # Either search stops at the first NaN, so the two extremes show every value that is not finite.
    best = logits.argmax()
    if not (np.isfinite(logits[best]) and np.isfinite(logits.min())):
        count = logits.size - np.count_nonzero(np.isfinite(logits))
        raise ValueError(f"{count} of {logits.size} logits are not finite; a deep check finds damaged weights")
    return best


def _is(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _nucleus(weights: NDArray[np.float64], share: float) -> NDArray[np.intp]:
    """The places of the fewest weights that hold `share` of the sum. Of equal weights the first are taken."""
    total = weights.sum()
    # Weights below this floor together hold less than the share left out, so they need not be sorted.
    places = np.flatnonzero(weights >= min(1.0, (1 - share) * total / weights.size))
    heavy = weights[places]
    falling = np.sort(heavy)[::-1]
    count = min(int(np.searchsorted(np.cumsum(falling), share * total)) + 1, falling.size)
    keep: NDArray[np.bool_] = heavy > falling[count - 1]
    keep[np.flatnonzero(heavy == falling[count - 1])[: count - np.count_nonzero(keep)]] = True
    return places[keep]
