"""From the arrays that transformers' processors give, to each picture as [channels, height, width]."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.calls import Floats
from enginecheck.program.pictures import Geometry

# The array that says where each picture lies in `pixel_values`.
LAYOUTS = {
    "idefics3": "pixel_attention_mask",
    "qwen2_vl": "image_grid_thw",
    "pixtral": "image_sizes",
    "gemma4": "image_position_ids",
}


def pictures_in(kind: str, tower: Geometry, inputs: Mapping[str, Any]) -> list[Floats]:
    """Raises ValueError for arrays that do not fit the tower, or each other."""
    pixels, name = np.asarray(inputs["pixel_values"]), LAYOUTS.get(kind, "")
    layout = None if inputs.get(name) is None else np.asarray(inputs[name])
    patch = tower.channels * tower.patch**2
    wanted: dict[str, tuple[int | str, ...]] = {
        "idefics3": ("batch", "tiles", tower.channels, "height", "width"),
        "qwen2_vl": ("patches", patch),
        "gemma4": ("pictures", "patches", patch),
    }
    _require("pixel_values", pixels, "f", wanted.get(kind, ("pictures", tower.channels, "height", "width")))
    pixels = pixels.astype(np.float32, copy=False)
    if kind == "idefics3":
        return _tiles(pixels, layout)
    if layout is None:
        if kind in ("qwen2_vl", "gemma4"):
            raise ValueError(f"pixel_values needs {name} beside it")
        return list(pixels)
    if kind == "pixtral":
        _require(name, layout, "iu", (len(pixels), 2))
        if (layout < 1).any() or (layout > pixels.shape[2:]).any():
            raise ValueError(f"{name} must lie within the {pixels.shape[2]} × {pixels.shape[3]} of pixel_values")
        return [each[:, :height, :width] for each, (height, width) in zip(pixels, layout, strict=True)]
    if kind == "gemma4":
        _require(name, layout, "i", (*pixels.shape[:2], 2))
        return [_placed(tower, *pair) for pair in zip(pixels, layout, strict=True)]
    return _by_squares(tower, pixels, layout)


def _require(name: str, array: NDArray[Any], kinds: str, shape: tuple[int | str, ...]) -> None:
    fits = array.ndim == len(shape) and all(
        isinstance(a, str) or a == b for a, b in zip(shape, array.shape, strict=True)
    )
    if not fits or array.dtype.kind not in kinds:
        wanted = f"{'floats' if kinds == 'f' else 'whole numbers'} of [{', '.join(map(str, shape))}]"
        raise ValueError(f"{name} must be {wanted}, not {array.dtype} of {list(array.shape)}")


def _tiles(pixels: Floats, mask: NDArray[Any] | None) -> list[Floats]:
    """A tile of zeros only pads the batch."""
    real = pixels.any((2, 3, 4))
    if pixels.shape[3] != pixels.shape[4]:
        raise ValueError(f"a tile must be square, not {pixels.shape[3]} × {pixels.shape[4]} pixels")
    if mask is not None:
        _require(LAYOUTS["idefics3"], mask, "biuf", (*pixels.shape[:2], *pixels.shape[3:]))
        if not mask[real].all():
            raise ValueError("pixel_attention_mask hides part of a tile; only whole tiles are computed")
    return list(pixels[real])


def _by_squares(tower: Geometry, patches: Floats, grids: NDArray[Any]) -> list[Floats]:
    """Qwen's patches come square by square."""
    _require("image_grid_thw", grids, "iu", ("pictures", 3))
    merge, size = tower.merge, tower.patch
    if (grids[:, 0] != 1).any() or (grids < 1).any() or (grids[:, 1:] % merge).any():
        raise ValueError(f"each row of image_grid_thw must be 1 and two multiples of {merge}")
    counts = grids.prod(1)
    if counts.sum() != len(patches):
        raise ValueError(f"image_grid_thw has {counts.sum():,} patches, and pixel_values {len(patches):,}")
    pictures = []
    for rows, (_, down, across) in zip(np.split(patches, counts.cumsum()[:-1]), grids, strict=False):
        squares = rows.reshape(down // merge, across // merge, merge, merge, tower.channels, size, size)
        pictures.append(squares.transpose(4, 0, 2, 5, 1, 3, 6).reshape(tower.channels, down * size, across * size))
    return pictures


def _placed(tower: Geometry, patches: Floats, places: NDArray[Any]) -> Floats:
    """Gemma 4's patches each have their column and row, and -1 where they only pad."""
    real = (places != -1).any(1)
    patches, places, size = patches[real], places[real], tower.patch
    across, down = places.max(0, initial=0) + 1
    if down * across != len(places) or places.min() < 0 or len(np.unique(places, axis=0)) < len(places):
        raise ValueError("image_position_ids must cover each picture's patches once")
    ordered = patches[np.lexsort(places.T)].reshape(down, across, size, size, tower.channels)
    return np.asarray(ordered.transpose(4, 0, 2, 1, 3).reshape(tower.channels, down * size, across * size))
