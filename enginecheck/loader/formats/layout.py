"""What a checkpoint declares about its quantisation, and how one module is stored under it."""

from collections.abc import Callable
from typing import NamedTuple

from enginecheck.loader.checkpoint import TensorInfo

WHOLE = 0
"""A side of a tile that spans the matrix."""
BY_TENSOR = (WHOLE, WHOLE)
BY_CHANNEL = (1, WHOLE)


class Layout(NamedTuple):
    """One way to store a matrix as (value - zero) * scale, with one scale and one zero for each `tile` of it."""

    format: str
    tile: tuple[int, int]
    bits: int = 8
    scale: str = "weight_scale"  # the last piece of the scales' name
    packed: bool = False  # the values are bit fields of 32-bit words
    zeros: bool = False
    zeros_less_one: bool = False  # as in GPTQ's first version
    reordered: bool = False  # a tensor gives each column's tile
    squeezed: bool = False  # the scales may lack axes of size 1, or have more of them
    scale_bytes: float = 0  # the usual size of a tile's scale, for estimates; 0 for that of the model's floats

    @property
    def zeros_are_packed(self) -> bool:
        """Whether the zeros, if there are any, are bit fields too."""
        return self.packed and self.tile[0] == 1


def microscaled(name: str) -> Layout:
    """The layout of "mxfp4", "mxfp8" or "nvfp4": small floats, with a scale of one byte for each 32 or 16."""
    if name not in ("mxfp4", "mxfp8", "nvfp4"):
        raise Unsupported(name)
    return Layout(name.upper(), (1, 16 if name == "nvfp4" else 32), int(name[-1]), scale_bytes=1)


Layouts = tuple[Layout, ...]
"""The ways in which a module may be stored. None at all means plain floats."""


class Parts(dict[str, TensorInfo]):
    """`TensorInfo.parts` of a decodable scheme. The roles are values, scales, zeros, order and shape."""

    __slots__ = ("layout",)
    layout: Layout


class Scheme(NamedTuple):
    """A declared quantisation. `key` is the config key or the file that declares it."""

    name: str
    key: str
    layouts: Callable[[str], Layouts] | None = None  # by module; None for a scheme that is refused
    strict: bool = False  # the reference cannot load floats into a module that has a layout
    bits: int = 4  # of a refused scheme, for a guess at its shapes
    # For estimates, where `layouts` does not serve: the scheme is refused, or its makers use less than it allows.
    sized: Callable[[str], Layouts] | None = None
    embeddings: bool = False  # it may quantise an embedding


class Unsupported(Exception):
    """The declared scheme can be neither decoded nor sized. The argument is its name."""


class Invalid(Exception):
    """A setting that cannot be followed. The arguments are its key and the reason."""
