"""Whether an engine's logits are a reference's, up to rounding."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

_COARSE = 1e-3  # a tolerance above this is for 16 bits or fewer


class ProbeInput(NamedTuple):
    """Ids, of which those from `prefix` on are fed singly through the cache. None stands for one pass."""

    ids: tuple[int, ...]
    prefix: int | None = None


def row_errors(want: Logits, got: Logits, top_k: bool = False) -> NDArray[np.float64]:
    """For the last rows of `want`: the RMS of the difference over the spread of the logits.

    Rows are centred, so that logprobs compare like logits. With `top_k`, NaN marks a token that the engine did not
    show, and a row with none shown has the error NaN. Otherwise what is not finite is infinitely wrong.
    """
    want = want[-len(got) :]
    shown = ~(np.isnan(got) | np.isnan(want)) if top_k else np.ones(got.shape, bool)
    with np.errstate(all="ignore"):
        apart, count = np.where(shown, got.astype(np.float64) - want, 0), shown.sum(-1, keepdims=True)
        apart = np.where(shown, apart - apart.sum(-1, keepdims=True) / count, 0)
        spread = np.where(np.isnan(want), np.nansum(want, -1, keepdims=True) / count, want).std(-1)
        errors = np.sqrt(np.square(apart).sum(-1) / count[:, 0]) / np.maximum(spread, 1e-30)
    return np.where(count[:, 0] > 1, np.where(np.isfinite(errors), errors, np.inf), np.nan)


def overall_error(errors: NDArray[np.float64], tolerance: float) -> float:
    """The worst row's. In 16 bits an expert chosen differently spoils single rows, so medians count instead."""
    errors = errors[~np.isnan(errors)]
    if not len(errors) or np.isinf(errors).any():
        return math.inf
    if not is_coarse(tolerance):
        return float(errors.max())
    return float(max(np.median(errors), np.median(errors[len(errors) // 2 :])))


def is_coarse(tolerance: float) -> bool:
    """Whether rounding hides small differences."""
    return tolerance > _COARSE
