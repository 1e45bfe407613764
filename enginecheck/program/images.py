"""The parts of the vision ops that are no matrix product: cutting an image up, its positions, and pooling."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Grid = tuple[int, int]

_CUBIC = -0.75  # the sharpness of torch's bicubic kernel


def patches(pixels: Array, size: tuple[int, ...], leading: bool) -> tuple[Array, Grid]:
    """A row for each whole patch of [channels, height, width], after a row of zeros if a class token is `leading`."""
    channels, (height, width) = len(pixels), size
    down, across = pixels.shape[1] // height, pixels.shape[2] // width
    cut = pixels[:, : down * height, : across * width].reshape(channels, down, height, across, width)
    rows = cut.transpose(1, 3, 0, 2, 4).reshape(down * across, channels * height * width)
    return np.pad(rows, ((int(leading), 0), (0, 0))), (down, across)


def offsets(bias: Array | None, token: Array | None, positions: Array, grid: Grid, stored: Grid, resize: bool) -> Array:
    """What is added to each of those rows' projections, for an image of `grid` patches."""
    first = int(token is not None)
    table = positions[first:]
    if grid != stored:
        if not resize or 0 in grid:
            raise ValueError(
                f"the image has {grid[0]} × {grid[1]} patches, and the model takes {stored[0]} × {stored[1]}"
            )
        down, across = (_bicubic(*sizes).astype(table.dtype) for sizes in zip(grid, stored, strict=True))
        table = (across @ (down @ table.reshape(stored[0], -1)).reshape(grid[0], stored[1], -1)).reshape(
            -1, table.shape[1]
        )
    table = table if bias is None else table + bias
    return table if token is None else np.concatenate([(token + positions[0])[None], table])


def _bicubic(new: int, old: int) -> Array:
    """[new, old]: each new sample as a blend of four old ones, with the edges repeated."""
    places = (np.arange(new) + 0.5) * old / new - 0.5
    sources = np.floor(places)[:, None] + np.arange(-1, 3)
    d = abs(sources - places[:, None])
    weights = np.where(d <= 1, ((_CUBIC + 2) * d - _CUBIC - 3) * d * d + 1, _CUBIC * (((d - 5) * d + 8) * d - 4))
    blend = np.zeros((new, old))
    np.add.at(blend, (np.arange(new)[:, None], sources.clip(0, old - 1).astype(int)), weights)
    return blend


def pool(x: Array, parts: tuple[str, ...], start: int = 0) -> Array:
    """[1, size for each part], from [tokens, size]. The tokens before `start`, a prompt's, take no part."""
    return np.concatenate([_POOLINGS[part](x[start:], start) for part in parts], dtype=x.dtype)[None]


_POOLINGS: dict[str, Callable[[Array, int], Any]] = {
    "first": lambda x, _: x[0],
    "last": lambda x, _: x[-1],
    "rest": lambda x, _: x[1:].mean(0),
    "all": lambda x, _: x.mean(0),
    "max": lambda x, _: x.max(0),
    "sqrt": lambda x, _: x.sum(0) / len(x) ** 0.5,
    "weighted": lambda x, start: np.average(x, 0, np.arange(len(x)) + start + 1),
}
