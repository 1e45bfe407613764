"""Choosing the next token from logits."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

_RUN = 256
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
        return int(ids[0 if len(ids) == 1 else _drawn(weights, self._random.random())])

    def candidates(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.intp], Floats]:
        """The ids that may be drawn, in rising order, and weights in proportion to their chances.

        A pass over the whole vocabulary is in float32, for speed. What is left of it is weighed in float64.
        """
        logits = np.asarray(logits)
        best = _likeliest(logits)
        if self.temperature == 0:
            return np.array([best]), np.ones(1)
        share, total = self.top_p if self.top_p != 1 else None, None
        if self.top_k is not None and self.top_k < logits.size:
            ids = highest(logits, self.top_k)
        else:
            weights = self._weights(logits - logits[best])
            if not (share or self.min_p):
                return np.arange(logits.size), weights
            total = float(weights.sum())
            # Weights below the first floor together hold less than the share left out, so they need not be sorted.
            floor = min(1.0, (1 - share) * total / logits.size) if share else self.min_p or 0.0
            ids = np.flatnonzero(weights >= 0.99 * floor)
        weights = self._weights(logits[ids].astype(np.float64) - logits[best])
        if share:
            kept = _nucleus(weights, share * (total or weights.sum()))
            ids, weights = ids[kept], weights[kept]
        if self.min_p:
            kept = np.flatnonzero(weights >= self.min_p)  # the likeliest token's weight is 1
            ids, weights = ids[kept], weights[kept]
        return ids, weights

    def _weights(self, shifted: Floats) -> Floats:
        """In place of logits from which the highest was taken."""
        with np.errstate(over="ignore", under="ignore"):
            shifted /= min(max(self.temperature, 1 / _HUGE), _HUGE)
            return np.exp(shifted, out=shifted)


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


def highest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest logits and of those that tie with them, in rising order."""
    # The peaks of some columns are among the logits, so the count-th highest of those is a floor that is quick to find.
    columns = min(max(4 * _RUN, count), logits.size)
    peaks = logits[: logits.size - logits.size % columns].reshape(-1, columns).max(axis=0)
    ids = np.flatnonzero(logits >= np.partition(peaks, -count)[-count])
    kept: NDArray[np.intp] = ids[logits[ids] >= np.partition(logits[ids], -count)[-count]]
    return kept


def _nucleus(weights: Floats, mass: float) -> NDArray[np.intp]:
    """The places of the fewest weights that add up to `mass`. Of equal weights the first are taken."""
    falling = np.sort(weights)[::-1]
    count = min(int(np.searchsorted(np.cumsum(falling), mass)) + 1, falling.size)
    keep: NDArray[np.bool_] = weights > falling[count - 1]
    keep[np.flatnonzero(weights == falling[count - 1])[: count - np.count_nonzero(keep)]] = True
    return np.flatnonzero(keep)


def _drawn(weights: Floats, share: float) -> int:
    """The place at which the running sum passes this share of the whole. Long ones are summed by runs first."""
    first = 0
    if len(weights) > 4 * _RUN:
        edges = np.cumsum(np.append(0.0, np.add.reduceat(weights, np.arange(0, len(weights), _RUN))))
        run = int(np.searchsorted(edges, share * edges[-1], side="right")) - 1
        share = min((share * edges[-1] - edges[run]) / (edges[run + 1] - edges[run]), math.nextafter(1, 0))
        weights = weights[(first := run * _RUN) : first + _RUN]
    edges = np.cumsum(weights, dtype=np.float64)
    return first + int(np.searchsorted(edges, share * edges[-1], side="right"))
