"""What storing some values in a format does to them: how far it moves them, and whether it keeps their order."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.blocks import Rows
from enginecheck.loader.formats.coded import Coded
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.stacked import Stacked
from enginecheck.loader.formats.types import FLOATS
from enginecheck.loader.stored import Stored

Floats = NDArray[np.float32]

RUN = 16  # no ggml format has fewer values under one scale
ARITHMETIC = 1e-5  # of a value: what a converter's float32 arithmetic, such as -exp(w), may leave

# The root mean square error, as a share of the largest of each 32 values. llama.cpp's quantiser stays at least a sixth
# below these on SmolLM2-135M, with and without an importance matrix. Q8_0 has nothing to choose, and gives 0.00227.
_SCALAR = {
    **{"Q4_0": 0.052, "Q4_1": 0.043, "Q5_0": 0.027, "Q5_1": 0.021, "Q8_0": 0.00255},
    **{"Q2_K": 0.16, "Q3_K": 0.087, "Q4_K": 0.042, "Q5_K": 0.021, "Q6_K": 0.012},
    **{"IQ4_NL": 0.045, "IQ4_XS": 0.045, "MXFP4": 0.065, "NVFP4": 0.065, "TQ1_0": 0.32, "TQ2_0": 0.32},
}
# These round several values at once, to an entry of a codebook, and so keep no order.
_CODEBOOK = {
    **{"IQ1_S": 0.29, "IQ1_M": 0.31, "IQ2_XXS": 0.23, "IQ2_XS": 0.19, "IQ2_S": 0.15},
    **{"IQ3_XXS": 0.125, "IQ3_S": 0.09},
}
# The bits after the point, and the smallest normal value.
_PRECISION = {"F16": (10, 2.0**-14), "BF16": (7, 2.0**-126), "F8_E4M3": (3, 2.0**-6), "F8_E5M2": (2, 2.0**-14)}
_TINY = 2.0**-25  # the error that passing through float16 gives a value, or a scale, below its normal range
_UNIFORM = 12**-0.5  # the root mean square error of rounding to the nearest step
# Multiples of that for integer schemes, whose quantisers search and clip. GPTQ also moves each column's error into the
# later ones, which gives 1.3 to 2.4 on SmolLM2-135M, and leaves only its first column as plain rounding would.
_SEARCHED, _COMPENSATED, _FIRST_COLUMN = 1.7, 3.0, 1.25


class Rounding(NamedTuple):
    """Both arrays have the values' shape."""

    typical: Floats  # the root mean square of the error is below that of these
    bound: Floats | None  # no value moves further; None where a quantiser may clip or compensate
    ordered: bool  # of two values in a RUN, the larger never comes out smaller


def exact(values: Floats) -> Rounding:
    """Of values that were not rounded to a narrower format."""
    bound = np.abs(values) * np.float32(ARITHMETIC) + np.float32(_TINY)
    return Rounding(bound, bound, True)


def rounding(item: Stored, rows: Rows, values: Floats, other: Floats | None, original: bool) -> Rounding:
    """Of these rows, which decode to `values`. `other` is the other side's; it is `original` if it is in floats."""
    if item.format in FLOATS:
        bound = exact(values).typical + (_step(values, item.format) / 2 if item.format in _PRECISION else 0)
        return Rounding(bound, bound, True)
    if isinstance(item, Scaled):
        return _scaled(item, rows, values, other if original else None)
    if isinstance(item, Stacked):  # E2M1's steps are at most half of a value, and no less than a half
        codes = item.values(rows)
        steps = np.maximum(np.abs(codes) / 2, 0.5) if item.layout.floats else _step(codes, item.parts["values"].format)
        steps = np.asarray(steps * np.abs(item.scales(rows)), np.float32)
        return Rounding(steps * np.float32(1.15 * _UNIFORM) + np.float32(_TINY), None, False)
    block = 256 if item.format.startswith("TQ") else 32
    sizes = np.abs(values) if other is None else np.maximum(np.abs(values), np.abs(other))
    peaks = sizes.reshape(-1, block).max(1).repeat(block).reshape(values.shape)
    if item.format == "Q8_0":  # half a step, the rounding of the scale, and a pass through BF16 on the way
        floor = np.float32(127 * _TINY)
        return Rounding(np.hypot(peaks * _SCALAR["Q8_0"], floor), peaks * (0.57 / 124) + sizes / 256 + floor, True)
    share = _SCALAR.get(item.format) or _CODEBOOK[item.format]
    # NVFP4's scales are FP8. The others' are float16, under integers of up to twelve bits.
    floor = np.float32(2.0**-10 if item.format == "NVFP4" else 1024 * _TINY)
    return Rounding(np.hypot(peaks * share, floor), None, item.format in _SCALAR)


def _step(values: Floats, format: str) -> Floats:
    """The distance from each value to the next larger one in a float format."""
    bits, smallest = _PRECISION[format]
    power_of_two = (np.ascontiguousarray(values).view(np.uint32) & np.uint32(0x7F800000)).view(np.float32)
    step: Floats = np.maximum(power_of_two, np.float32(smallest)) * np.float32(2.0**-bits)
    return step


def _scaled(item: Scaled, rows: Rows, values: Floats, original: Floats | None) -> Rounding:
    tiles = np.arange(item.columns) // (item.layout.tile[1] or item.columns) if item.order is None else item.order
    steps = np.abs(item.scales(rows))[:, tiles]
    if isinstance(item, Coded):
        steps = steps * item.gaps(item.index(rows))
    elif item.format == "MXFP8":  # a scale that is a power of two may clip
        steps = steps * _step(item.values(item.index(rows)), item.parts["values"].format)
    elif (kind := item.parts["values"].format) in _PRECISION:
        steps = steps * _step(item.values(item.index(rows)), kind)
        # Some quantisers divide by the scale in BF16, and store the scale in it.
        bound = steps / 2 + np.abs(values) / 100 + _TINY
        return Rounding(np.asarray(steps * (1.15 * _UNIFORM), np.float32), np.asarray(bound, np.float32), False)
    margin = _COMPENSATED
    if original is not None and item.layout.bits > 5:  # with fewer bits, either margin is beyond a fine-tune
        errors, plain = (np.linalg.norm(each, axis=0) for each in (values - original, steps * _UNIFORM))
        margin = _COMPENSATED if (errors <= _FIRST_COLUMN * plain).any() else _SEARCHED
    return Rounding(steps * np.float32(margin * _UNIFORM) + np.float32(_TINY), None, False)


def disordered(a: Floats, b: Floats, most: int = 4096) -> int:
    """In how many runs two values have one order in `a` and the other in `b`. Up to `most` runs are looked at."""
    stride = math.ceil(a.size / RUN / most) | 1  # odd, so that it does not keep to the same columns
    first, second = (each.reshape(-1, RUN)[::stride] for each in (a, b))
    swapped = (first[:, :, None] > first[:, None]) & (second[:, :, None] < second[:, None])
    return int(swapped.any((1, 2)).sum())
