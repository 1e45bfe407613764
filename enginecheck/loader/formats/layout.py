"""What a checkpoint declares about its quantisation, and how one module is stored under it."""

from collections.abc import Callable, Mapping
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
    label: str = ""  # the name that targets know it by, where that is not `format`
    floats: bool = False  # the bit fields are E2M1 or E4M3
    values: str = ""  # the last piece of their name, where the format does not settle it
    overall: str = ""  # that of one more scale, for the whole matrix
    banks: str = ""  # the `label` of a bank of experts, if its maker stores those [experts, in, out]
    # What a module of bitsandbytes states about itself:
    state: str = ""  # the piece that does so
    shape: tuple[int, ...] = ()
    blocks: tuple[int, int] = (0, 0)  # the values under one scale, and the scales under one of their own

    @property
    def name(self) -> str:
        """The format of a tensor in this layout."""
        return self.label or self.format

    @property
    def zeros_are_packed(self) -> bool:
        """Whether the zeros, if there are any, are bit fields too."""
        return self.packed and self.tile[0] == 1


def microscaled(name: str) -> Layout:
    """The layout of "mxfp4", "mxfp8" or "nvfp4": small floats, with a scale of one byte for each 32 or 16."""
    if name not in ("mxfp4", "mxfp8", "nvfp4"):
        raise Unsupported(name)
    if name == "mxfp8":
        return Layout("FP8", (1, 32), scale_bytes=1, label="MXFP8")
    return Layout(f"PACKED_{name.upper()}", (1, 16 if name == "nvfp4" else 32), 4, scale_bytes=1, floats=True)


Layouts = tuple[Layout, ...]
"""The ways in which a module may be stored. None at all means plain floats."""


class Parts(dict[str, TensorInfo]):
    """`TensorInfo.parts` of a decodable scheme, by role: values, scales, zeros and so on.

    With an `expert`, they are those of a whole bank, and the tensor is that one of its matrices.
    """

    __slots__ = ("expert", "layout")

    def __init__(self, parts: Mapping[str, TensorInfo], layout: Layout, expert: int | None = None) -> None:
        self.update(parts)
        self.layout, self.expert = layout, expert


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
