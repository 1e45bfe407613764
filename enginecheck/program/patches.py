"""What the ops in `towers.py` mean, in plain NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_PADDING = {"none": (0, 0), "first": (1, 0), "last": (0, 1)}


def _patchify(pixels: Array, size: int, token: str, channels_last: bool, signed: bool) -> Array:
    channels, down, across = len(pixels), pixels.shape[1] // size, pixels.shape[2] // size
    cut = pixels[:, : down * size, : across * size].reshape(channels, down, size, across, size)
    rows = cut.transpose((1, 3, 2, 4, 0) if channels_last else (1, 3, 0, 2, 4)).reshape(down * across, -1)
    return np.pad(2 * (rows - 0.5) if signed else rows, (_PADDING[token], (0, 0)))


def _patch_grid(pixels: Array, size: int, token: str) -> Array:
    grid = np.indices((pixels.shape[1] // size, pixels.shape[2] // size)).reshape(2, -1).T
    return np.pad(grid, (_PADDING[token], (0, 0)), constant_values=-1)


def _patch_positions(grid: Array, table: Array, embedding: Array | None, kind: str, token: str) -> Array:
    (rows, columns), (down, across) = grid.T, grid.max(0) + 1
    side = math.isqrt(len(table))
    if kind == "axes":
        if max(down, across) > table.shape[1]:
            raise ValueError(f"the picture has {down} × {across} patches, and a side may have {table.shape[1]}")
        out: Array = table[0, columns] + table[1, rows]
    elif kind == "nearest":
        out = table[_nearest(down, side)[rows] * side + _nearest(across, side)[columns]]
    elif kind == "bilinear":
        square = table[: side * side].reshape(side, -1)
        stretched = (_bilinear(down, side) @ square).reshape(down, side, -1)
        out = (_bilinear(across, side) @ stretched)[rows, columns].astype(table.dtype)
    else:
        if len(table) != len(grid):
            count = len(table) - (token != "none")
            raise ValueError(f"the picture has {down} × {across} patches, and the model takes {count:,} in all")
        out = table[np.where(rows < 0, -(token == "last"), rows * across + columns + (token == "first"))]
    return out if embedding is None else out + (rows < 0)[:, None] * embedding


def _nearest(new: int, old: int) -> Array:
    """For each new sample, the old one in whose span it starts. The arithmetic is float32, like the reference's."""
    starts = np.minimum(np.arange(new, dtype=np.float32) * (np.float32(1) / np.float32(new)), np.float32(1 - 1e-6))
    return np.asarray(np.searchsorted((np.arange(1, old) / old).astype(np.float32), starts, side="right"))


def _bilinear(new: int, old: int) -> Array:
    """[new, old]: each new sample as a blend of two old ones. The first and the last of both coincide."""
    places = np.arange(new) * (old - 1) / max(new - 1, 1)
    return np.maximum(1 - abs(places[:, None] - np.arange(old)), 0).astype(np.float32)


def axial_rotations(grid: Array, size: int, theta: float, layout: str) -> Array:
    """[patches, cosines then sines], for the pairs in the order of `paired`."""
    steps = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    first, second = grid.T.astype(np.float32)[..., None]
    if layout in ("by-axis", "adjacent"):
        first, second = second + (layout == "adjacent"), first + (layout == "adjacent")
    angles = np.concatenate((first * steps[::2], second * steps[layout == "alternating" :: 2]), axis=1)
    return np.concatenate((np.cos(angles), np.sin(angles)), axis=1)


def paired(size: int, layout: str) -> Array:
    """A head's places: the first of every pair, then the second."""
    shape = {"by-axis": (2, 2, -1), "adjacent": (-1, 2, 1)}.get(layout, (1, 2, -1))
    return np.arange(size).reshape(shape).swapaxes(0, 1).ravel()


def _axial_rope(x: Array, grid: Array, theta: float, layout: str) -> Array:
    cos, sin = np.split(axial_rotations(grid, x.shape[-1], theta, layout)[:, None], 2, axis=-1)
    first, second = np.split(paired(x.shape[-1], layout), 2)
    out = np.empty_like(x)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def windows(grid: Array, window: int | None) -> Array:
    """The number of each patch's window."""
    if window is None:
        return np.zeros(len(grid), np.int64)
    numbers: Array = grid[:, 0] // window * (grid[:, 1].max() // window + 1) + grid[:, 1] // window
    return numbers


def _patch_attend(q: Array, k: Array, v: Array, grid: Array, scale: float, window: int | None) -> Array:
    out, numbers, group = np.empty_like(q), windows(grid, window), q.shape[1] // k.shape[1]
    for number in np.unique(numbers):
        rows = np.flatnonzero(numbers == number)
        for head in range(q.shape[1]):
            scores = q[rows, head] @ k[rows, head // group].T * scale
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            out[rows, head] = weights / weights.sum(-1, keepdims=True) @ v[rows, head // group]
    return out


def _merge_patches(x: Array, grid: Array, size: int, how: str, first: int) -> Array:
    order = np.lexsort(grid.T[::-1])  # row by row, after the class token
    if size == 1:
        return x[order[first:]]
    down, across = grid.max(0) + 1
    whole = order[-down * across :].reshape(down, across)[: down - down % size, : across - across % size]
    squares = x[whole.reshape(down // size, size, across // size, size).swapaxes(1, 2).reshape(-1, size * size)]
    if how == "mean":
        return np.asarray(squares.mean(1))
    return (squares.swapaxes(1, 2) if how == "by-channel" else squares).reshape(len(squares), size * size * x.shape[1])


PATCH_OPS: dict[str, Callable[..., Any]] = {
    "patchify": _patchify,
    "patch_grid": _patch_grid,
    "patch_positions": _patch_positions,
    "axial_rope": _axial_rope,
    "patch_attend": _patch_attend,
    "merge_patches": _merge_patches,
    "concat": lambda a, b: np.concatenate((a, b), axis=-1),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
