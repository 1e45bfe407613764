"""ggml's simple block formats: each run of 32 weights is `scale * code + offset`."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.repair.distill.settings import DistillError

Floats = NDArray[np.float32]

BLOCK = 32
_LARGEST_HALF = 65504
_CHUNK = 2048  # blocks that are searched at once, so that they stay in cache


class Codes(NamedTuple):
    """A format's range of codes, and the codes that the search tries for a block's largest weight."""

    low: int
    high: int
    offset: bool
    reaches: tuple[float, ...]


FORMATS = {
    "Q4_0": Codes(-8, 7, False, (-8, -7, -7.33, -7.67, -8.33, -8.67, -9, -9.5, -10.2, 6.7, 7, 7.4, 7.8)),
    "Q4_1": Codes(0, 15, True, (15, 14, 14.33, 14.67, 15.33, 15.67, 16, 16.5, 17, 18)),
    "Q8_0": Codes(-127, 127, False, (127, 126, 125, 124)),
}


@dataclass(frozen=True)
class Grid:
    """A quantised matrix. `codes` is [rows, columns]; `scales` and `offsets` are [rows, blocks]."""

    format: str
    codes: NDArray[np.int8]
    scales: Floats
    offsets: Floats

    def values(self) -> Floats:
        """The matrix that a reader of `packed` gets."""
        values = blocked(self.codes).astype(np.float32)
        values *= half(self.scales)[..., None]
        if FORMATS[self.format].offset:
            values += half(self.offsets)[..., None]
        return values.reshape(self.codes.shape)

    def packed(self) -> NDArray[np.uint8]:
        """The ggml blocks, as [rows, bytes a row]."""
        kind, codes = FORMATS[self.format], blocked(self.codes)
        if kind.high - kind.low < 16:
            codes = codes - kind.low
            codes = codes[..., : BLOCK // 2] | codes[..., BLOCK // 2 :] << 4
        heads = (self.scales, self.offsets) if kind.offset else (self.scales,)
        parts = [np.ascontiguousarray(half(each), "<f2")[..., None].view(np.uint8) for each in heads]
        return np.concatenate([*parts, codes.view(np.uint8)], -1).reshape(len(codes), -1)


def blocked(matrix: NDArray[Any]) -> NDArray[Any]:
    """[rows, columns] as [rows, blocks, 32]."""
    return matrix.reshape(len(matrix), -1, BLOCK)


def half(values: Floats) -> Floats:
    """The nearest finite float16s."""
    return values.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16).astype(np.float32)


def inverse(values: Floats) -> Floats:
    """1 / values, and 0 for what is too small to matter."""
    return np.divide(1, values, out=np.zeros_like(values), where=abs(values) > 1e-30)


def require_format(format: str, shape: tuple[Any, ...], name: str) -> None:
    """Raise unless a tensor of this shape can be stored in this format."""
    if format not in FORMATS:
        raise DistillError(f"{name} cannot be rounded to {format!r}; there are {', '.join(FORMATS)}")
    if not shape or shape[-1] % BLOCK or 0 in shape:
        raise DistillError(f"{name} of {shape} cannot be {format}: its rows must be a multiple of {BLOCK} long")


def nearest(matrix: Floats, format: str, importance: Floats | None = None) -> Grid:
    """Each weight at its nearest code, under the scale with the least squared error times each column's importance."""
    kind, rows = FORMATS[format], max(1, _CHUNK * BLOCK // matrix.shape[1])
    weights = np.ones(matrix.shape[1], np.float32) if importance is None else importance
    weights = weights.reshape(-1, BLOCK) / weights.reshape(-1, BLOCK).sum(-1, keepdims=True)
    parts = [_search(blocked(matrix[start : start + rows]), weights, kind) for start in range(0, len(matrix), rows)]
    codes, scales, offsets = map(np.concatenate, zip(*parts, strict=True))
    return Grid(format, codes.reshape(matrix.shape), scales, offsets)


def _search(x: Floats, weights: Floats, kind: Codes) -> tuple[NDArray[np.int8], Floats, Floats]:
    """Try each reach, and fit the scale and offset to its codes by least squares. A block's weights sum to 1."""
    low, high = x.min(-1), x.max(-1)
    best, scales, mean_codes, mean_x = np.zeros((4, *low.shape), np.float32)
    if kind.offset:
        mean_x = np.vecdot(x, weights)
        unit = (x - ((low + high) / 2)[..., None]) * inverse(high - low)[..., None]
    else:
        unit = x * inverse(np.where(-low > high, low, high))[..., None]
    weighted = (x - mean_x[..., None]) * weights
    for reach in kind.reaches:
        codes = np.rint(unit * reach + kind.high / 2 if kind.offset else unit * reach).clip(kind.low, kind.high)
        if kind.offset:
            mean = np.vecdot(codes, weights)
            codes -= mean[..., None]
        match = np.vecdot(codes, weighted)
        scale = match * inverse(np.vecdot(codes * codes, weights))
        better = match * scale > best
        best, scales = np.where(better, match * scale, best), np.where(better, scale, scales)
        if kind.offset:
            mean_codes = np.where(better, mean, mean_codes)
    scales, offsets = half(scales), half(mean_x - scales * mean_codes)
    codes = np.rint((x - offsets[..., None]) * inverse(scales)[..., None]).clip(kind.low, kind.high)
    return codes.astype(np.int8), scales, offsets


def quantize(tensor: Floats, format: str) -> NDArray[np.uint8]:
    """A tensor's ggml blocks, as [..., bytes a row]. It needs no text."""
    require_format(format, tensor.shape, "a tensor")
    if not np.isfinite(tensor).all():
        raise DistillError(f"a tensor with values that are not finite cannot be rounded to {format}")
    matrix = np.asarray(tensor, np.float32).reshape(-1, tensor.shape[-1])
    return nearest(matrix, format).packed().reshape(*tensor.shape[:-1], -1)
