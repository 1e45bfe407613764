"""The values that depend on a token's position alone: rope's angles, the query temperature, and buckets."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.program.attributes import Buckets, Rope, Temperature

Floats = NDArray[np.float32]

_FARTHEST = 1 << 20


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
    inv_freq[list(rope.still)] = 0
    if rope.reverse:
        inv_freq = -inv_freq
    return inv_freq if divisors is None else inv_freq / divisors


def rotations(inv_freq: Floats, magnitude: float, positions: NDArray[np.integer]) -> Floats:
    """[positions, cosines then sines]."""
    angles = positions.astype(np.float32)[:, None] * inv_freq
    return np.asarray(np.concatenate((np.cos(angles), np.sin(angles)), axis=1) * magnitude, np.float32)


def sinusoids(shape: tuple[int, int], endpoint: bool = False) -> Floats:
    """[positions, sines then cosines], with periods that grow to 10,000 times the first. `endpoint` includes that."""
    count, size = shape
    angles = np.arange(count)[:, None] / 10000 ** (np.arange(0, size, 2) / (size - 2 * endpoint))
    return np.concatenate((np.sin(angles), np.cos(angles[:, : size // 2])), axis=1).astype(np.float32)


def temperatures(setting: Temperature, positions: NDArray[np.integer]) -> Floats:
    """The factor on each position's query."""
    if setting.power:
        return np.asarray((1 + (positions + setting.offset) / setting.length) ** setting.beta, np.float32)
    return np.asarray(1 + setting.beta * np.log1p((positions + setting.offset) // setting.length), np.float32)


def bucket_of(buckets: Buckets, offsets: NDArray[np.integer]) -> NDArray[np.int32]:
    """The bucket of each key that lies so many positions after its query."""

    def log(x: Any) -> Any:  # rounded to float32 like the references', since a bucket's edge may be a whole number
        return np.log(np.float32(x).astype(np.float64)).astype(np.float32)

    found: NDArray[Any]
    if buckets.kind == "deberta":
        span, found = buckets.count // 2, -offsets
        if buckets.distance:
            exact = span // 2
            far = log(np.maximum(abs(offsets), exact) / exact) / log((buckets.distance - 1) / exact)
            found = np.where(abs(offsets) <= exact, found, (np.ceil(far * (exact - 1)) + exact) * np.sign(found))
        return np.asarray((found + span).clip(0, buckets.count - 1), np.int32)
    causal = buckets.kind == "t5-causal"
    count, apart = (buckets.count, np.maximum(-offsets, 0)) if causal else (buckets.count // 2, abs(offsets))
    exact = count // 2
    far = log(np.maximum(apart, exact) / exact) / np.float32(math.log(buckets.distance / exact)) * (count - exact)
    found = np.where(apart < exact, apart, np.minimum(exact + far.astype(int), count - 1))
    return np.asarray(found if causal else found + count * (offsets > 0), np.int32)


def bucket_table(buckets: Buckets) -> NDArray[np.int32]:
    """The buckets of the offsets from -reach to reach, beyond which they no longer change."""
    outermost, reach = bucket_of(buckets, np.array([-_FARTHEST, _FARTHEST])), 1
    while (bucket_of(buckets, np.array([-reach, reach])) != outermost).any():
        reach *= 2
    return bucket_of(buckets, np.arange(-reach, reach + 1))
