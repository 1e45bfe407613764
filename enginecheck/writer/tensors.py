"""A tensor that is yet to be written: a shape, a format, and a way to make any of its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import frexp, prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.blocks import decode
from enginecheck.loader.formats.types import FLOATS, GGML_BY_NAME, SAFETENSORS_BITS
from enginecheck.loader.weights import Weights

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]
Rows = NDArray[np.int64]

_CHUNK = 1 << 20  # values that are made at once


@dataclass(frozen=True)
class Tensor:
    """Its last axis is a row. `values` gives rows as a reader will see them, and `raw` as they will be stored.

    A tensor in a safetensors quantisation scheme has no `raw`. `origin` is where an unchanged one lies.
    """

    shape: tuple[int, ...]
    format: str
    values: Callable[[Rows], Floats]
    raw: Callable[[Rows], Bytes] | None
    origin: TensorInfo | None = None

    @property
    def columns(self) -> int:
        """The number of values in a row."""
        return self.shape[-1] if self.shape else 1

    @property
    def nbytes(self) -> int:
        """Its size as stored."""
        return self.origin.nbytes if self.origin else stored_size(self.shape, self.format)

    def chunks(self) -> Iterator[Rows]:
        """All rows, a few megabytes at a time."""
        count, step = prod(self.shape[:-1]), max(1, _CHUNK // max(self.columns, 1))
        return (np.arange(start, min(start + step, count)) for start in range(0, count, step))

    def array(self) -> Floats:
        """All values."""
        whole = np.empty((prod(self.shape[:-1]), self.columns), np.float32)
        for rows in self.chunks():
            whole[rows[0] : rows[-1] + 1] = self.values(rows)
        return whole.reshape(self.shape)


def stored_size(shape: Sequence[int], format: str) -> int:
    """The bytes that a tensor takes, in an element type of either container."""
    if kind := GGML_BY_NAME.get(format):
        return prod(shape) // kind.block * kind.size
    return prod(shape) * SAFETENSORS_BITS[format] // 8


def stored(weights: Weights, name: str, info: TensorInfo) -> Tensor:
    """A checkpoint's tensor. Its pages are given back after each read, so that a whole model is never resident."""

    def read(rows: Rows, raw: bool) -> Any:
        tensor = weights[name]
        found = tensor.raw[rows] if raw and tensor.raw is not None else tensor.decode(rows)
        tensor.release()
        return found

    copy = None if info.parts else lambda rows: read(rows, raw=True)
    return Tensor(info.shape, info.format, lambda rows: read(rows, raw=False), copy, info)


def encoded(shape: Sequence[int], format: str, raw: Callable[[Rows], Bytes]) -> Tensor:
    """A tensor of which the stored rows can be made."""
    return Tensor(tuple(shape), format, lambda rows: decode(format, raw(rows), shape[-1] if shape else 1), raw)


def computed(shape: Sequence[int], format: str, values: Callable[[Rows], Floats]) -> Tensor:
    """A tensor of which the values can be made, to be rounded to a float format."""
    return encoded(shape, format, lambda rows: float_bytes(values(rows), format))


def rounded(matrix: Floats, format: str) -> Floats:
    """Rows as they read back from a float format."""
    return decode(format, float_bytes(matrix, format), matrix.shape[1])


def held(values: Floats, format: str = "F32") -> Tensor:
    """An array in `format` if that loses nothing, and else in F32."""
    matrix = np.asarray(values, np.float32).reshape(-1, values.shape[-1] if values.shape else 1)
    if format not in FLOATS or not np.array_equal(rounded(matrix, format), matrix):
        format = "F32"
    return computed(values.shape, format, matrix.__getitem__)


def scaled(tensor: Tensor, factor: float, rough: bool = False) -> Tensor:
    """A multiple of a tensor. It is widened to F32 where its own format would round, unless it may be `rough`."""
    if factor == 1:
        return tensor
    if rough:
        format = tensor.format if tensor.format in FLOATS else "BF16"
    else:
        format = "BF16" if tensor.format == "BF16" and abs(frexp(factor)[0]) == 0.5 else "F32"
    return computed(tensor.shape, format, lambda rows: tensor.values(rows) * np.float32(factor))


def gathered(tensor: Tensor, index: Rows) -> Tensor:
    """Some rows of a matrix, in its own format where rows can be copied."""
    if np.array_equal(index, np.arange(tensor.shape[0])):
        return tensor
    shape, raw = (len(index), tensor.columns), tensor.raw
    if raw:
        return encoded(shape, tensor.format, lambda rows: raw(index[rows]))
    return computed(shape, "F32", lambda rows: tensor.values(index[rows]))


def joined(parts: Sequence[Tensor]) -> Tensor:
    """Matrices one below the other."""
    if len(parts) == 1:
        return parts[0]
    alike = all(part.raw and part.format == parts[0].format for part in parts)
    parts = parts if alike else [computed(part.shape, "F32", part.values) for part in parts]
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])

    def raw(rows: Rows) -> Bytes:
        kind = GGML_BY_NAME[parts[0].format]
        found = np.empty((len(rows), parts[0].columns // kind.block * kind.size), np.uint8)
        for part, start in zip(parts, starts, strict=False):
            if part.raw and (own := (rows >= start) & (rows < start + part.shape[0])).any():
                found[own] = part.raw(rows[own] - start)
        return found

    return encoded((int(starts[-1]), parts[0].columns), parts[0].format, raw)


def float_bytes(values: Floats, format: str) -> Bytes:
    """Values rounded to a float format, as they are stored."""
    if format == "BF16":
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        return ((bits + (0x7FFF + (bits >> 16 & 1))) >> 16).astype("<u2").view(np.uint8)  # to nearest, ties to even
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(values, f"<f{GGML_BY_NAME[format].size}").view(np.uint8)
