"""How far logits are from a reference's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

_CHUNK = 1 << 17  # logits that are compared at once, so that they stay in cache


class Divergence(NamedTuple):
    """The mean KL divergence from the reference in nats, the share of equal best tokens, and ‖got − want‖ / ‖want‖.

    A value that is not finite makes the first and the last infinite.
    """

    kl: float
    top1: float
    relative_error: float


def relative_error(want: NDArray[Any], got: NDArray[Any]) -> float:
    """‖got − want‖ / ‖want‖."""
    with np.errstate(all="ignore"):
        apart, size = (np.square(each, dtype=np.float64).sum() for each in (got - want, want))
        return _finite_or_infinite(np.sqrt(apart / size) if apart else 0.0)


def divergence(want: NDArray[Any], got: NDArray[Any]) -> Divergence:
    """Of two arrays of [positions, vocabulary]."""
    return Divergence(kl_divergence(want, got), agreement(want, got), relative_error(want, got))


def agreement(want: NDArray[Any], got: NDArray[Any]) -> float:
    """The share of the positions at which both have the same best token."""
    return float((want.argmax(-1) == got.argmax(-1)).mean())


def kl_divergence(
    want: NDArray[Any], got: NDArray[Any], dtype: DTypeLike = np.float64, grad: NDArray[Any] | None = None
) -> float:
    """The mean KL(want ‖ got) of logits of [positions, vocabulary], in nats, worked out in `dtype`.

    `grad`, which may be `got`, is set to its gradient by `got`.
    """
    total, rows = 0.0, max(1, _CHUNK // want.shape[-1])
    with np.errstate(all="ignore"):
        for start in range(0, len(want), rows):
            part = slice(start, start + rows)
            (log_p, p), (log_q, q) = (softmax(np.asarray(each[part], dtype)) for each in (want, got))
            total += float(np.vecdot(p, log_p - log_q).sum())
            if grad is not None:
                grad[part] = (q - p) / len(want)
    return max(_finite_or_infinite(total / len(want)), 0.0)


def softmax(logits: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Log-probabilities and probabilities."""
    logs = logits - logits.max(-1, keepdims=True)
    # Products with subnormal numbers are many times slower, and a probability of e^-50 counts for nothing.
    odds = np.exp(np.maximum(logs, -50))
    total = odds.sum(-1, keepdims=True)
    logs -= np.log(total)
    odds /= total
    return logs, odds


def _finite_or_infinite(value: float) -> float:
    return float(value) if math.isfinite(value) else math.inf
