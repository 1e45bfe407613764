"""From a picture to a tower's tiles, and to the tokens that stand for them, as transformers' processors do it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from enginecheck.engine.calls import Floats
from enginecheck.program.pictures import Geometry, Processor

_MOST_PIXELS = 1 << 26
_LONGEST_IDEFICS_EDGE = 4096


class Tiles(NamedTuple):
    """A picture as the tower takes it. If it was split, into `down` × `across` tiles, the last shows all of it."""

    images: list[Image.Image]
    down: int = 0
    across: int = 0


def _resized(p: Processor, image: Image.Image, height: int, width: int) -> Image.Image:
    if not height or not width:
        raise ValueError(f"a picture of {image.width} × {image.height} pixels is too narrow for this model")
    if height * width > _MOST_PIXELS:
        raise ValueError(f"the picture would have {width} × {height} pixels once resized, which is too many")
    return image.resize((width, height), Image.Resampling(p.resample))


def _cropped(p: Processor, image: Image.Image) -> Image.Image:
    if not p.crop:
        return image
    top, left = (image.height - p.crop[0]) // 2, (image.width - p.crop[1]) // 2
    return image.crop((left, top, left + p.crop[1], top + p.crop[0]))


def _split(image: Image.Image, tile: int, whole: Image.Image) -> Tiles:
    down, across = image.height // tile, image.width // tile
    corners = ((column * tile, row * tile) for row in range(down) for column in range(across))
    return Tiles([*(image.crop((x, y, x + tile, y + tile)) for x, y in corners), whole], down, across)


def _fixed(p: Processor, _: Geometry, image: Image.Image) -> Tiles:
    if p.fill:
        square = Image.new("RGB", (side := max(image.size), side), p.fill)
        square.paste(image, ((side - image.width) // 2, (side - image.height) // 2))
        image = square
    if edge := p.size.get("shortest_edge"):
        image = _resized(p, image, *(int(edge * each / min(image.size)) for each in (image.height, image.width)))
    elif p.size:
        image = _resized(p, image, p.size["height"], p.size["width"])
    return Tiles([_cropped(p, image)])


def _with_longest(height: int, width: int, longest: int, multiple: int) -> tuple[int, int]:
    """The size with that longer side. The other keeps the ratio, and is rounded down and then up to a `multiple`."""
    ratio = width / height
    other = int(longest / ratio if width >= height else longest * ratio)
    other = max(-(-other // multiple), 0) * multiple
    return (other, longest) if width >= height else (longest, other)


def _idefics3(p: Processor, _: Geometry, image: Image.Image) -> Tiles:
    if longest := p.size.get("longest_edge"):
        height, width = (max(each, 1) for each in _with_longest(image.height, image.width, longest, 2))
        if longest > _LONGEST_IDEFICS_EDGE:
            height, width = (max(each, 1) for each in _with_longest(height, width, _LONGEST_IDEFICS_EDGE, 1))
        image = _resized(p, image, height, width)
    elif p.size:
        image = _resized(p, image, p.size["height"], p.size["width"])
    if p.split:
        longest = -(-max(image.size) // p.tile) * p.tile
        image = _resized(p, image, *_with_longest(image.height, image.width, longest, p.tile))
    whole = _resized(p, image, p.tile, p.tile)
    return _split(image, p.tile, whole) if p.split and max(image.size) > p.tile else Tiles([whole])


def _qwen2_vl(p: Processor, tower: Geometry, image: Image.Image) -> Tiles:
    if not p.size:
        return Tiles([image])
    if max(image.size) / min(image.size) > 200:
        raise ValueError(f"a picture of {image.width} × {image.height} pixels is over 200 times as long as it is wide")
    step, area, given = tower.patch * tower.merge, image.height * image.width, (image.height, image.width)
    height, width = (round(each / step) * step for each in given)
    if height * width > p.size["longest_edge"]:
        shrink = math.sqrt(area / p.size["longest_edge"])
        height, width = (max(step, math.floor(each / shrink / step) * step) for each in given)
    elif height * width < p.size["shortest_edge"]:
        grow = math.sqrt(p.size["shortest_edge"] / area)
        height, width = (math.ceil(each * grow / step) * step for each in given)
    return Tiles([_resized(p, image, height, width)])


def _pixtral(p: Processor, tower: Geometry, image: Image.Image) -> Tiles:
    if p.size:
        step, given = tower.patch * tower.merge, (image.height, image.width)
        limits = (p.size.get("longest_edge") or p.size[key] for key in ("height", "width"))
        shrink = max(1, *(each / limit for each, limit in zip(given, limits, strict=True)))
        image = _resized(p, image, *(-(-math.floor(each / shrink) // step) * step for each in given))
    return Tiles([_cropped(p, image)])


def _gemma4(p: Processor, tower: Geometry, image: Image.Image) -> Tiles:
    if not p.size:
        return Tiles([image])
    step = tower.patch * tower.merge
    factor = math.sqrt(p.most * step**2 / (image.height * image.width))
    down, across = (math.floor(factor * each / step) for each in (image.height, image.width))
    if not down:
        down, across = 1, min(image.width // image.height, p.most)
    elif not across:
        down, across = min(image.height // image.width, p.most), 1
    return Tiles([_resized(p, image, down * step, across * step)])


def _llama4(p: Processor, _: Geometry, image: Image.Image) -> Tiles:
    """The canvas of tiles that needs the least enlarging, or else the least shrinking; of equals, the smallest."""
    grids = [(down, across) for down in range(1, p.most + 1) for across in range(1, p.most // down + 1)]
    scales = (np.array(grids, np.float32) * p.tile / np.array([image.height, image.width], np.float32)).min(1)
    scale = scales.max() if p.largest_canvas or scales.max() < 1 else scales[scales >= 1].min()
    down, across = min((grid for grid, each in zip(grids, scales, strict=True) if each == scale), key=math.prod)
    height, width = down * p.tile, across * p.tile
    canvas = Image.new("RGB", (width, height))
    if not p.largest_canvas:
        height, width = min(max(image.height, p.tile), height), min(max(image.width, p.tile), width)
    if width / image.width < height / image.height:
        height = min(math.floor(image.height * (width / image.width)), height)
    else:
        width = min(math.floor(image.width * (height / image.height)), width)
    canvas.paste(_resized(p, image, max(height, 1), max(width, 1)))
    return _split(canvas, p.tile, _resized(p, image, p.tile, p.tile)) if down * across > 1 else Tiles([canvas])


_KINDS: dict[str, Callable[[Processor, Geometry, Image.Image], Tiles]] = {
    "gemma3": _fixed,
    "gemma4": _gemma4,
    "idefics3": _idefics3,
    "llama4": _llama4,
    "llava": _fixed,
    "pixtral": _pixtral,
    "qwen2_vl": _qwen2_vl,
}


def tiles_of(p: Processor, tower: Geometry, image: Image.Image) -> Tiles:
    """A picture, resized and split. What is transparent shows white."""
    if not image.width or not image.height:
        raise ValueError("the picture has no pixels")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return _KINDS[p.kind](p, tower, image.convert("RGB"))


def pixels_of(p: Processor, tower: Geometry, tile: Image.Image) -> Floats:
    """[channels, height, width]. A tower for video takes each colour once for each frame."""

    def rounded(values: ArrayLike) -> Floats:
        exact = np.asarray(values, np.float32)
        return _to_bfloat16(exact) if p.kind == "llama4" and p.std != (1, 1, 1) else exact  # as its processor rounds

    mean, std = (rounded(np.array(each))[:, None] for each in (p.mean, p.std))
    levels = rounded(rounded(rounded(np.arange(256) * p.rescale) - mean) / std)
    values = np.stack([each[np.asarray(band)] for each, band in zip(levels, tile.split(), strict=True)])
    return np.asarray(values.repeat(tower.channels // 3, axis=0), np.float32)


def _to_bfloat16(values: Floats) -> Floats:
    bits = np.asarray(values, np.float32).view(np.uint32)
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32))


def placeholder(kind: str, token: str, marks: list[str]) -> str:
    """What a chat template writes for a picture. `token` and `marks` are the texts of a Splice's ids."""
    return marks[0] if kind == "gemma3" else "<|image|>" if kind == "llama4" else token


def expansion(kind: str, tower: Geometry, tiles: Tiles, token: str, marks: list[str]) -> str:
    """The text that takes the placeholder's place."""
    size = tiles.images[0].height, tiles.images[0].width
    run, rows, columns = token * tower.tokens(*size), range(1, tiles.down + 1), range(1, tiles.across + 1)
    if kind == "idefics3":
        fake = "<fake_token_around_image>"
        lines = ["".join(f"{fake}<row_{row}_col_{column}>{run}" for column in columns) + "\n" for row in rows]
        return "".join(lines) + "\n" * bool(lines) + f"{fake}<global-img>{run}{fake}"
    if kind == "llama4":
        line = "<|tile_x_separator|>".join([run] * tiles.across) + "<|tile_y_separator|>"
        return f"<|image_start|>{line * tiles.down}<|image|>{run}<|image_end|>"
    if kind == "pixtral":
        down, across = tower.squares(*size)
        return "[IMG_BREAK]".join([token * across] * down) + "[IMG_END]"
    gap = "\n\n" if kind == "gemma3" else ""
    return f"{gap}{marks[0]}{run}{marks[1]}{gap}" if marks else run
