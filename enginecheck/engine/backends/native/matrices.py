"""A stored matrix as the C kernels read it: one of their formats, with its scales, table and order of columns."""

from collections.abc import Container
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.examine.native_formats import has_signed_bytes, native_codes
from enginecheck.loader.formats.bits import unpack
from enginecheck.loader.formats.coded import Coded
from enginecheck.loader.formats.scaled import AWQ_PLACES, Scaled
from enginecheck.loader.stored import Stored

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

BAND = 16  # these three as in csrc/calls.h
F32, F16, BF16 = range(3)
LIMBS = 3

_GRIDS = ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_FLOATS = ("E4M3", "CODEBOOK")  # the codes that are not multiplied as integers
_NIBBLES = ("NIBBLES", "E2M1", "SPLIT_E2M1", "BYTE_CODEBOOK")  # those that are, and have four bits
_ZEROS = {"E2M1": 12, "SPLIT_E2M1": 12, "BYTE_CODEBOOK": 128}  # what the kernels' tables add to a value
_PANEL = 32  # the most rows that a kernel reads at once
_WHOLE_ROW = 62  # a shift that leaves no column but the first
_UNITS = {"E2M1": 0.5, "SPLIT_E2M1": 0.5, "BYTE_CODEBOOK": 1 / 127, "E4M3": 2.0**120}  # see widen_E4M3
_VALUES_AT_ONCE = 1 << 21


class Plane(NamedTuple):
    """As in csrc/calls.h."""

    data: NDArray[np.generic]
    type: int
    shift: int
    step: int
    band: int


class Scaling(NamedTuple):
    """As in csrc/calls.h."""

    scales: Plane
    offsets: Plane
    relative: bool
    overall: float


class NativeMatrix(NamedTuple):
    """`Matrix` of csrc/calls.h, with the name of its format."""

    raw: Bytes
    format: str
    scaling: Scaling | None = None
    table: NDArray[np.generic] | None = None
    order: NDArray[np.int32] | None = None
    in_limbs: bool = False  # its input can be split into LIMBS, and so lose nothing by being rounded to bytes


def convert(matrix: Stored, formats: Container[str], fast: bool = False) -> NativeMatrix | None:
    """None if none of the kernels' `formats` can hold it. ggml's formats and floats are not copied.

    With `fast`, a codebook is rounded to bytes.
    """
    if not isinstance(matrix, Scaled):
        if matrix.format not in formats or matrix.raw is None:
            return None
        grid = _grid(matrix.format) if matrix.format in _GRIDS else None
        return NativeMatrix(np.ascontiguousarray(matrix.raw), matrix.format, table=grid)
    format = native_codes(matrix.layout, matrix.parts["values"].format, matrix.columns)
    codebook = matrix.codebook if isinstance(matrix, Coded) and format == "CODEBOOK" else None
    if fast and codebook is not None and np.abs(codebook).max() == 1:
        format = "BYTE_CODEBOOK"
    by_group = None if matrix.order is None else np.argsort(matrix.order, kind="stable").astype(np.int32)
    if matrix.order is not None and not np.array_equal(matrix.order[by_group], _runs(matrix)):
        return None  # its groups are not all of one size
    if not (format and matrix.rows and (scaling := _scaling(matrix, format))):
        return None
    order = by_group
    if format in _NIBBLES:
        low_first = _low_nibbles_first(matrix.columns, int(codebook is not None))
        order = low_first if by_group is None else by_group[low_first]
    table = None if codebook is None else _with_planes(codebook) if format == "CODEBOOK" else _in_bytes(codebook)
    return NativeMatrix(_codes(matrix, format, by_group), format, scaling, table, order, format not in _FLOATS)


@cache
def _grid(format: str) -> NDArray[np.uint32]:
    """The table of csrc/grids.h, from the points that the gguf package has."""
    from gguf import quants

    kind = getattr(quants, format)
    kind.init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid[0, 0]).astype(np.uint8)
    words = ranks[:, :4] | ranks[:, 4:] << 2 if ranks.shape[1] == 8 else ranks
    return np.concatenate([words, words[:, :2] | words[:, 2:] << 4], axis=None).view(np.uint32)


def _with_planes(codebook: NDArray[Any]) -> Bytes:
    """The table of look_up_nibbles in csrc/vector.h."""
    floats = np.ascontiguousarray(codebook, np.float32).view(np.uint8).reshape(16, 4)
    return np.concatenate([floats, floats.T], axis=None)


def _in_bytes(codebook: NDArray[Any]) -> Bytes:
    """The table of codes_BYTE_CODEBOOK in csrc/schemes.h."""
    signed = np.rint(codebook * 127).astype(np.int8).view(np.uint8)
    return np.concatenate([signed ^ np.uint8(128), signed])


@cache
def _low_nibbles_first(columns: int, low: int) -> NDArray[np.int32]:
    """A byte has column `low` of a pair in its low half. Matrices that share this array share their prepared input."""
    return (np.arange(columns, dtype=np.int32) ^ low).reshape(-1, 4, 2).transpose(0, 2, 1).ravel()


def _runs(matrix: Scaled) -> NDArray[np.intp]:
    return np.arange(matrix.columns) // (matrix.layout.tile[1] or matrix.columns)


def _padded(rows: int) -> int:
    """Whole panels, and one more for a lookup, which reads a panel from any band."""
    return -(-rows // _PANEL) * _PANEL + _PANEL


def _in_bands(rows: NDArray[Any], bands: NDArray[Any]) -> None:
    """Write [rows, columns] to the start of [bands, columns, BAND]."""
    whole, rest = divmod(len(rows), BAND)
    bands[:whole] = rows[: whole * BAND].reshape(whole, BAND, rows.shape[1]).transpose(0, 2, 1)
    if rest:
        bands[whole, :, :rest] = rows[-rest:].T


def _codes(matrix: Scaled, format: str, by_group: NDArray[np.int32] | None) -> Bytes:
    """The codes in bands, shaped as rows."""
    words = matrix.columns // (4 if format in ("BYTES", "E4M3") else 8)
    size = _padded(matrix.rows) * words
    room = np.zeros(size + BAND, np.uint32)
    bands = room[-room.ctypes.data // 4 % BAND :][:size].reshape(-1, words, BAND)  # a vector stays in one cache line
    step = max(_VALUES_AT_ONCE // matrix.columns // BAND, 1) * BAND
    for first in range(0, matrix.rows, step):
        rows = slice(matrix.start + first, matrix.start + min(first + step, matrix.rows))
        _in_bands(_words(matrix, rows, format == "NIBBLES", by_group), bands[first // BAND :])
    matrix.release()
    return bands.view(np.uint8).reshape(-1, 4 * words)


def _words(matrix: Scaled, rows: slice, nibbles: bool, by_group: NDArray[np.int32] | None) -> NDArray[np.uint32]:
    """Some rows of the parts as bytes or as nibbles, the first in the lowest bits. Integers count from the least."""
    layout, stored = matrix.layout, matrix.parts["values"].raw
    if layout.format == "AWQ":
        words = _awq_words(stored, rows)
    else:
        words = stored.view(np.uint32)[:, rows].T if layout.format == "GPTQ" else stored[rows].view(np.uint32)
    bits, words = (8, words ^ np.uint32(0x80808080)) if has_signed_bytes(layout) else (layout.bits, words)
    if bits in (4, 8) and by_group is None:
        return words
    codes = unpack(np.ascontiguousarray(words).view(np.uint8), bits, matrix.columns)
    codes = codes if by_group is None else codes.take(by_group, axis=1)
    return np.ascontiguousarray(codes[:, ::2] | codes[:, 1::2] << 4 if nibbles else codes).view(np.uint32)


def _awq_words(stored: Bytes, rows: slice) -> NDArray[np.uint32]:
    """A stored word has one column of eight rows, so each square of eight by eight nibbles is transposed."""
    first, end = rows.start // 8, -(-rows.stop // 8)
    squares = stored.view(np.uint32)[:, first:end].reshape(-1, 8, end - first).transpose(1, 2, 0).copy()
    for apart, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        low, high = squares.reshape(4 // apart, 2, -1).swapaxes(0, 1)
        swapped = (low >> 4 * apart ^ high) & mask
        high ^= swapped
        low ^= swapped << 4 * apart
    words = squares.swapaxes(0, 1)[:, AWQ_PLACES].reshape(8 * (end - first), -1)
    return words[rows.start - 8 * first : rows.stop - 8 * first]


def _scaling(matrix: Scaled, format: str) -> Scaling | None:
    layout, index = matrix.layout, matrix.index(slice(None))
    group = layout.tile[1]
    shift = group.bit_length() - 1 if 0 < group < matrix.columns else _WHOLE_ROW
    scales, overall = matrix.factors(index)
    if format == "E4M3" and np.abs(scales).max() >= 256:
        return None  # times the unit, it would be beyond float32
    # What is to be taken from a code, as the kernels unpack it, to give the value that `Scaled.values` has.
    middle = 128 if has_signed_bytes(layout) else (layout.format == "PACKED_INT") << layout.bits - 1
    zero = _ZEROS.get(format, middle)
    overall *= _UNITS.get(format, 1)
    if "biases" in matrix.parts:
        return Scaling(_plane(scales, shift), _plane(matrix.parts["biases"].decode(index), shift), False, overall)
    zeros = matrix.zeros(index)
    offsets = np.full((1, 1), -zero, np.float32) if zeros is None else -zeros - np.float32(zero)
    return Scaling(_plane(scales, shift, once=format != "SPLIT_E2M1"), _plane(offsets, shift), True, overall)


def _plane(values: Floats, shift: int, once: bool = True) -> Plane:
    """[rows, groups] in the narrowest type that holds them exactly, and only `once` if all are the same."""
    values = np.ascontiguousarray(values)
    if once and (values == values[0, 0]).all():
        return Plane(np.full(BAND, values[0, 0]), F32, _WHOLE_ROW, 0, 0)
    narrow: NDArray[np.generic]
    if not (halves := values.view(np.uint16))[:, ::2].any():
        narrow, kind = halves[:, 1::2], BF16
    else:
        with np.errstate(over="ignore"):
            narrow, kind = values.astype(np.float16), F16
        if not np.array_equal(narrow, values):
            narrow, kind = values, F32
    data = np.zeros((_padded(len(values)) // BAND, values.shape[1], BAND), narrow.dtype)
    _in_bands(narrow, data)
    return Plane(data, kind, shift, BAND, data[0].size)
