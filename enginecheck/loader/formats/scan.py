"""Passes over all of a tensor's values, a little at a time, that leave no pages mapped behind them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.coded import Coded
from enginecheck.loader.formats.mxfp4 import Mxfp4
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.types import GGML_BY_NAME
from enginecheck.loader.stored import Stored

_VALUES_AT_ONCE = 1 << 19

# The exponent's bits: with all of them set, a float is not finite. F64 is decoded, since float32 may not hold it.
_EXPONENTS = {"F32": 0x7F800000, "F16": 0x7C00, "BF16": 0x7F80}

# Where a block's float16 scales lie. The rest of it is small integers, so finite scales mean finite values.
_SCALE_OFFSETS = {
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0", "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), (0,)),
    **dict.fromkeys(("IQ4_NL", "IQ4_XS"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("Q3_K", "Q6_K", "TQ1_0", "TQ2_0"), (-2,)),
    "Q2_K": (-4, -2),
}
_SAFE_MX_EXPONENT = 252  # 6 * 2 ** (252 - 127) is the last that float32 holds
_SAFE_SCALE = 1e33  # times the largest FP8 value, still a float32
_FIRST_NONFINITE = {"F8_E4M3": 0x7F, "F8_E5M2": 0x7C}


def count_nonfinite(stored: Stored) -> tuple[int, int]:
    """How many of the decoded values are NaN, and how many infinite. A bad scale counts for every value under it."""
    nan = inf = 0
    for piece in _pieces(stored):
        if not _surely_finite(piece):
            values = piece.decode(slice(None))
            nan += int(np.count_nonzero(np.isnan(values)))
            inf += int(np.count_nonzero(np.isinf(values)))
    return nan, inf


def is_all_zero(stored: Stored) -> bool:
    """Whether every decoded value is zero. An ordinary tensor is settled by its first row."""
    if stored.decode(slice(0, 1)).any():
        return False
    return not any(piece.decode(slice(None)).any() for piece in _pieces(stored))


def _pieces(stored: Stored) -> Iterator[Stored]:
    if isinstance(stored, Blocks) and stored.columns > _VALUES_AT_ONCE and stored.format in GGML_BY_NAME:
        kind = GGML_BY_NAME[stored.format]  # rows too long to take whole: count in blocks instead
        stored = Blocks(stored.format, stored.raw.reshape(-1, kind.size), kind.block)
    step = max(1, _VALUES_AT_ONCE // max(stored.columns, 1))
    for start in range(0, stored.rows if stored.columns else 0, step):
        count = min(step, stored.rows - start)
        yield stored.narrow(start, count)
        # The piece before is released again: it shares a page with this one, and the system maps ahead and behind.
        back = min(start, step)
        stored.narrow(start - back, back + count).release()


def _surely_finite(piece: Stored) -> bool:
    """A quick test that reads only bits and scales. Where it fails, decoding decides."""
    if isinstance(piece, Mxfp4):
        return bool(piece.exponents.max() <= _SAFE_MX_EXPONENT)
    if isinstance(piece, Coded):
        return False
    if isinstance(piece, Scaled):
        values = piece.parts["values"]
        first = _FIRST_NONFINITE.get(values.format)
        if first and (values.narrow(piece.start, piece.rows).raw & 0x7F).max() >= first:
            return False
        return bool(np.abs(piece.scales(slice(None))).max() < _SAFE_SCALE)
    raw = piece.raw
    if raw is None or piece.format not in GGML_BY_NAME:
        return False
    size = GGML_BY_NAME[piece.format].size
    if piece.format in _EXPONENTS:
        return _finite(raw.view(f"u{size}"), _EXPONENTS[piece.format])
    if piece.format == "MXFP4":
        return bool(raw.reshape(-1, size)[:, 0].max() <= _SAFE_MX_EXPONENT)
    if piece.format in _SCALE_OFFSETS:
        halves = raw.view(np.uint16).reshape(-1, size // 2)
        return all(_finite(halves[:, offset // 2], _EXPONENTS["F16"]) for offset in _SCALE_OFFSETS[piece.format])
    return False


def _finite(bits: NDArray[np.unsignedinteger], exponent: int) -> bool:
    """The largest positive float is the largest signed integer, and the largest negative one the largest unsigned."""
    sign = 1 << 8 * bits.itemsize - 1
    return bool(bits.view(f"i{bits.itemsize}").max() < exponent and bits.max() < sign | exponent)
