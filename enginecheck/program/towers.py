"""The ops of a vision tower, and how its output enters a language model. `patches.py` defines each op in NumPy.

A tower's program takes one picture, or one tile of it, as `pixels` of [channels, height, width]. An op that depends on
where a patch lies reads that from the `grid`, so that the patches may be in any order.
"""

from typing import Literal, NamedTuple

from enginecheck.program.attributes import float32
from enginecheck.program.tensor import TracedTensor

ClassToken = Literal["none", "first", "last"]

Positions = Literal["table", "nearest", "bilinear", "axes"]
"""A row for each token; a square table, stretched over the picture in one of two ways; or a table for each axis."""

RopeLayout = Literal["halves", "alternating", "by-axis", "adjacent"]
"""Half of a head's pairs turn by the patch's row, and half by its column:

- halves: pair i is (i, i + size / 2). The row comes first, and both axes have the same frequencies.
- alternating: the same, but the axes take the frequencies of a whole head in turn.
- by-axis: the column turns the head's first half, and the row its second. Each pairs up its own two halves.
- adjacent: pair i is (2i, 2i + 1). The column comes first, both count from 1, and a class token does not turn.
"""

Merging = Literal["concat", "by-channel", "mean"]
"""A square of patches becomes one token: patch after patch, channel after channel, or as their mean."""


class Splice(NamedTuple):
    """A tower's rows take the place of the embedding of `token`, in order. The other fields are what else changes."""

    token: int
    marks: tuple[int, ...] = ()  # the ids before and after a picture's, where the config names them
    stand_in: int = 0  # the id that other tables are read with at those places
    deepstack: int = 0  # a row has so many more parts, which are added to the stream after the first layers
    axes: tuple[int, ...] = ()  # for each pair of the text's rope, the position that turns it: time, row or column
    unmasked: tuple[int, ...] = ()  # the layers in which a picture's tokens all see each other
    longest: int = 0  # the most tokens that do so


def patchify(
    pixels: TracedTensor, size: int, token: ClassToken = "none", channels_last: bool = False, signed: bool = False
) -> TracedTensor:
    """A row for each whole patch, and one of zeros for a class token. `signed` maps 0 to -1 and keeps 1."""
    return pixels.tracer.node("patchify", pixels, size=size, token=token, channels_last=channels_last, signed=signed)


def patch_grid(pixels: TracedTensor, size: int, token: ClassToken = "none") -> TracedTensor:
    """[patches, 2]: the row and the column of each of those. A class token's are -1."""
    return pixels.tracer.node("patch_grid", pixels, size=size, token=token)


def patch_positions(
    grid: TracedTensor, table: TracedTensor, embedding: TracedTensor | None, kind: Positions, token: ClassToken
) -> TracedTensor:
    """Each token's learned position, plus the class token's `embedding`."""
    return grid.tracer.node("patch_positions", grid, table, embedding, kind=kind, token=token)


def axial_rope(x: TracedTensor, grid: TracedTensor, theta: float, layout: RopeLayout) -> TracedTensor:
    """Rotate [patches, heads, size] by row and column."""
    return x.tracer.node("axial_rope", x, grid, theta=float32(theta), layout=layout)


def patch_attend(
    q: TracedTensor, k: TracedTensor, v: TracedTensor, grid: TracedTensor, scale: float, window: int | None = None
) -> TracedTensor:
    """Attention over the whole picture, or within each square of `window` × `window` patches."""
    return q.tracer.node("patch_attend", q, k, v, grid, scale=float32(scale), window=window)


def merge_patches(
    x: TracedTensor, grid: TracedTensor, size: int, how: Merging = "concat", first: int = 0
) -> TracedTensor:
    """One row for each whole square of `size` × `size` patches, row by row, without the class token.

    With a `size` of 1 the class token stays in front, and the rows before `first` are dropped.
    """
    return x.tracer.node("merge_patches", x, grid, size=size, how=how, first=first)


def concat(a: TracedTensor, b: TracedTensor) -> TracedTensor:
    """Each row of `a` followed by that of `b`."""
    return a.tracer.node("concat", a, b)


def clip(x: TracedTensor, low: TracedTensor, high: TracedTensor) -> TracedTensor:
    """`clamp`, between two stored scalars."""
    return x.tracer.node("clip", x, low, high)
