"""A text's token ids, cut into windows for training and windows that are held out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.repair.distill.settings import DistillError

Ids = NDArray[np.int64]

LEAST_TOKENS = 512
_LEAST_WINDOWS = 8


class Windows(NamedTuple):
    """Each is [windows, tokens]."""

    train: Ids
    held_out: Ids


def windows(ids: Sequence[int], length: int = 512, prefix: Sequence[int] = (), held_out: int = 4) -> Windows:
    """Windows of at most `length` ids that start with `prefix`. Up to an eighth, evenly spread, are held out."""
    if len(ids) < LEAST_TOKENS:
        raise DistillError(f"the text has {len(ids):,} tokens, and at least {LEAST_TOKENS} are needed; 200 KB is good")
    if length <= len(prefix):
        raise DistillError(f"a window of {length} has no room for text after the {len(prefix)} tokens that start it")
    size = min(length - len(prefix), len(ids) // _LEAST_WINDOWS)
    count = len(ids) // size
    cut = np.array(ids[: count * size], np.int64).reshape(count, size)
    cut = np.hstack((np.tile(np.array(prefix, np.int64), (count, 1)), cut))
    held = min(held_out, count // _LEAST_WINDOWS)
    chosen = (2 * np.arange(held) + 1) * count // (2 * held)
    return Windows(np.delete(cut, chosen, 0), cut[chosen])
