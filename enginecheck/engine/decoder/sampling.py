"""Choosing the next token from logits."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray


class Sampler:
    """Greedy at temperature 0; otherwise draws from what top-k and then top-p leave of the tempered distribution.

    A sampler has its own random generator, so equal seeds give equal draws whatever else runs.
    """

    def __init__(
        self, temperature: float = 0.0, top_k: int | None = None, top_p: float | None = None, seed: int | None = None
    ) -> None:
        if not (_is(temperature, Real) and 0 <= temperature < math.inf):
            raise ValueError(f"temperature must be a finite number, 0 or more, not {temperature!r}")
        if top_k is not None and not (_is(top_k, Integral) and top_k >= 1):
            raise ValueError(f"top_k must be a whole number, 1 or more, not {top_k!r}")
        if top_p is not None and not (_is(top_p, Real) and 0 < top_p <= 1):
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if seed is not None and not (_is(seed, Integral) and seed >= 0):
            raise ValueError(f"seed must be a whole number, 0 or more, not {seed!r}")
        self.temperature, self.top_k, self.top_p = float(temperature), top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: NDArray[np.float32]) -> int:
        """The id of the next token."""
        ids, weights = self.candidates(logits)
        if len(ids) == 1:
            return int(ids[0])
        edges = np.cumsum(weights)
        return int(ids[np.searchsorted(edges, self._random.random() * edges[-1], side="right")])

    def candidates(self, logits: NDArray[np.float32]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The ids that may be drawn, in rising order, and weights in proportion to their chances."""
        logits = np.asarray(logits)
        if logits.ndim != 1 or not logits.size:
            raise ValueError(f"logits must be one row with a value for each token, not of shape {logits.shape}")
        # Either search stops at the first NaN, so the two extremes show every value that is not finite.
        best = logits.argmax()
        if not (np.isfinite(logits[best]) and np.isfinite(logits.min())):
            count = logits.size - np.count_nonzero(np.isfinite(logits))
            raise ValueError(f"{count} of {logits.size} logits are not finite; a deep check finds damaged weights")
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
        if self.top_p is None or self.top_p == 1:
            return ids, weights
        kept = _nucleus(weights, self.top_p)
        return ids[kept], weights[kept]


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
