"""The values that depend on a token's position alone: rope's cosines and sines, and the query temperature."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.program.attributes import Rope, Temperature

Floats = NDArray[np.float32]


def frequencies(rope: Rope, divisors: Floats | None, length: int) -> Floats:
    """Each pair's angle per position, in a sequence that has `length` tokens so far.

    The arithmetic is float32 like the references': far positions multiply any other rounding of a frequency.
    """
    theta = rope.theta
    if rope.scaling == "dynamic" and length > rope.original:
        theta *= (rope.factor * length / rope.original - rope.factor + 1) ** (rope.dims / (rope.dims - 2))
    pairs = np.arange(rope.dims // 2, dtype=np.float32)
    periods = (theta ** (2 * pairs / rope.dims).astype(np.float64)).astype(np.float32)
    if rope.scaling == "longrope":
        periods *= np.array(rope.long if length > rope.original else rope.short, np.float32)
    inv_freq: NDArray[Any] = 1 / periods
    if rope.scaling == "linear":
        inv_freq /= rope.factor
    elif rope.scaling in ("yarn", "llama3"):
        low, high = rope.band
        if rope.scaling == "yarn":
            divided = np.clip((pairs - low) / (high - low), 0, 1)
        else:
            divided = 1 - np.clip((inv_freq * (rope.original / (2 * math.pi)) - low) / (high - low or 1e-9), 0, 1)
        inv_freq = inv_freq / rope.factor * divided + inv_freq * (1 - divided)
    if rope.turning is not None:
        inv_freq[rope.turning :] = 0
    return inv_freq if divisors is None else inv_freq / divisors


def rotations(inv_freq: Floats, magnitude: float, positions: NDArray[np.integer]) -> Floats:
    """[positions, cosines then sines]."""
    angles = positions.astype(np.float32)[:, None] * inv_freq
    return np.asarray(np.concatenate((np.cos(angles), np.sin(angles)), axis=1) * magnitude, np.float32)


def temperatures(setting: Temperature, positions: NDArray[np.integer]) -> Floats:
    """The factor on each position's query."""
    return np.asarray(1 + setting.beta * np.log1p((positions + setting.offset) // setting.length), np.float32)
