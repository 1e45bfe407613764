"""How far logits are from a reference's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROWS_AT_ONCE = 32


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
    total = 0.0
    with np.errstate(all="ignore"):
        for start in range(0, len(want), _ROWS_AT_ONCE):
            p, q = (_log_softmax(each[start : start + _ROWS_AT_ONCE]) for each in (want, got))
            total += float((np.exp(p) * (p - q)).sum())
    agreeing = float((want.argmax(-1) == got.argmax(-1)).mean())
    return Divergence(max(_finite_or_infinite(total / len(want)), 0.0), agreeing, relative_error(want, got))


def _log_softmax(logits: NDArray[Any]) -> Any:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _finite_or_infinite(value: float) -> float:
    return float(value) if math.isfinite(value) else math.inf
