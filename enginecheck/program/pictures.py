"""The pictures that a tower takes, and how its processor makes them. It imports no NumPy, so that a check can ask."""

from collections.abc import Mapping
from typing import NamedTuple

from enginecheck.program.graph import Graph


class Geometry(NamedTuple):
    """What a tower takes and gives. `side` counts patches, and is 0 where a picture may have any size."""

    channels: int
    patch: int
    merge: int
    side: int
    extra: int  # rows beyond one for each square of patches: a class token that is kept, or a patch that is dropped

    @classmethod
    def of(cls, graph: Graph, side: int) -> "Geometry":
        """Read off a tower's program."""
        grid, merge = (next(node.attrs for node in graph if node.op == op) for op in ("patch_grid", "merge_patches"))
        extra = (grid["token"] != "none") - merge["first"] if merge["size"] == 1 else 0
        return cls(int(graph.inputs["pixels"][0]), grid["size"], merge["size"], side, extra)

    def squares(self, height: int, width: int) -> tuple[int, int]:
        """The tokens down and across a picture of so many pixels."""
        return height // self.patch // self.merge, width // self.patch // self.merge

    def tokens(self, height: int, width: int) -> int:
        """The rows that such a picture becomes."""
        down, across = self.squares(height, width)
        return down * across + self.extra


class Processor(NamedTuple):
    """How a picture becomes pixels: (value * rescale - mean) / std, after its `kind` has used the other fields."""

    kind: str
    resample: int
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: Mapping[str, int]  # empty if pictures are not resized
    crop: tuple[int, int] | None = None
    fill: tuple[int, ...] = ()  # the colour with which a picture is padded to a square
    tile: int = 0  # the pixels along a tile's side
    split: bool = False
    most: int = 0  # tiles, or tokens
    largest_canvas: bool = False

    def most_patches(self, geometry: Geometry) -> int | None:
        """In one step of a tower for pictures of any size. None if nothing limits them."""
        if self.kind == "gemma4":
            return self.most * geometry.merge**2
        if not self.size:
            return None
        if self.kind == "qwen2_vl":
            return max(self.size["longest_edge"] // geometry.patch**2, geometry.merge**2)
        step = geometry.patch * geometry.merge
        down, across = (-(-self.size.get(key, self.size.get("longest_edge", 1)) // step) for key in ("height", "width"))
        return down * across * geometry.merge**2
