"""Random matrices in the quantisation schemes of safetensors: FP8, GPTQ, AWQ, compressed-tensors and MXFP4."""

from collections.abc import Mapping
from functools import cache
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.blocks import Blocks, decode
from enginecheck.loader.formats.layout import BY_TENSOR, Layout, Parts
from enginecheck.loader.formats.mxfp4 import Mxfp4
from enginecheck.loader.formats.parts import tiles, values_of
from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.types import FLOATS
from enginecheck.runtimes.twins.draws import normal_quantiles, random_bytes
from enginecheck.writer.tensors import Bytes, Tensor, encoded, float_bytes

_BY_COLUMN = ("GPTQ", "AWQ")  # these store the transposed matrix
_DEVIATIONS = {"F8_E4M3": 150.0, "F8_E5M2": 150.0, "I8": 42.0}  # at which normal values just fill the type
_E2M1_DEVIATION = 2.93

Stored = tuple[tuple[int, ...], NDArray[Any]]
"""A part's shape, and an array with its bytes."""


def usual_parts(name: str, layout: Layout, floats: str) -> Parts:
    """The parts that a scheme's makers store for a weight, without their shapes. `floats` is the model's format."""
    piece, values = values_of(layout)
    pieces = {"values": (piece, values.formats[0])}
    if layout.format == "MXFP4":
        pieces["scales"] = "scales", "U8"
    elif layout.format in _BY_COLUMN:
        pieces |= {"scales": ("scales", "F16"), "zeros": ("qzeros", "I32")}
        pieces |= {"order": ("g_idx", "I32")} if layout.format == "GPTQ" else {}
    else:
        pieces["scales"] = layout.scale, "F32" if layout.scale_bytes == 4 else floats
        pieces |= {"shape": ("weight_shape", "I64")} if layout.packed else {}
        pieces |= {"zeros": ("weight_zero_point", "I32" if layout.zeros_are_packed else "I8")} if layout.zeros else {}
        pieces |= {"order": ("weight_g_idx", "I32")} if layout.reordered else {}
    parts = Parts({}, layout)
    for role, (piece, format) in pieces.items():
        # A bank of experts has no ".weight": gate_up_proj has gate_up_proj_scale_inv, or gate_up_proj_blocks.
        own = name.removesuffix("weight") + piece if name.endswith(".weight") else f"{name}_{piece}"
        rank = 0 if layout.tile == BY_TENSOR and layout.scale_bytes else 1 if layout.tile == BY_TENSOR else 2
        parts[role] = TensorInfo(own.replace(f"{name}_weight", name), format, (1,) * rank, 0, 0, 0)
    return parts


def random_parts(
    info: TensorInfo, deviation: float, random: np.random.Generator, symmetric: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """A weight with about this standard deviation, and its parts by name. A `symmetric` GPTQ has fixed zeros."""
    assert isinstance(info.parts, Parts)
    layout, (*bank, rows, columns) = info.parts.layout, info.shape
    values, unit = _values(info.shape, layout, info.parts["values"].format, random)
    grid = (*bank, tiles(rows, layout.tile[0]), tiles(columns, layout.tile[1]))
    stored = {"values": values}
    for role, part in info.parts.items():
        if role == "scales":
            scales = (deviation / unit * random.uniform(0.6, 1.4, grid)).astype(np.float32)
            stored[role] = _scales(scales.T if layout.format in _BY_COLUMN else scales, layout, part)
        elif role == "zeros":
            stored[role] = _zeros(grid, layout, part, random, symmetric and layout.format == "GPTQ")
        elif role in ("order", "shape"):
            order = random.permutation(columns) if layout.reordered else np.arange(columns)
            numbers = order // (layout.tile[1] or columns) if role == "order" else np.array(info.shape)
            stored[role] = numbers.shape, numbers.astype("<i8" if part.format == "I64" else "<i4")
    blocks, parts = {}, {}
    for role, (shape, array) in stored.items():
        part, raw = info.parts[role], np.ascontiguousarray(array).reshape(prod(shape[:-1]), -1).view(np.uint8)
        blocks[role] = Blocks(part.format, raw, shape[-1] if shape else 1)
        parts[part.name] = encoded(shape, part.format, raw.__getitem__)
    whole = Mxfp4.of(blocks, info.shape) if info.format == "MXFP4" else Scaled.of(info.name, layout, blocks, info.shape)
    return Tensor(info.shape, info.format, whole.decode, None), parts


def _values(shape: tuple[int, ...], layout: Layout, format: str, random: np.random.Generator) -> tuple[Stored, float]:
    """The codes, and their standard deviation. Packed codes are uniform, so the order of their bits does not matter."""
    *outer, columns = shape
    if layout.format == "MXFP4":
        return ((*outer, columns // 32, 16), random_bytes(random, prod(outer), columns // 2)), _E2M1_DEVIATION
    if not layout.packed:
        return (shape, _normal_codes(format).take(random_bytes(random, prod(outer), columns))), _DEVIATIONS[format]
    if layout.format == "GPTQ":
        words: tuple[int, ...] = (_words(columns, layout), outer[0])
    else:
        words = (columns, _words(outer[0], layout)) if layout.format == "AWQ" else (*outer, _words(columns, layout))
    return (words, random_bytes(random, prod(words[:-1]), 4 * words[-1])), 2**layout.bits / 12**0.5


@cache
def _normal_codes(format: str) -> Bytes:
    """For each of 256 normal quantiles, the nearest byte in a format of eight bits."""
    values = np.nan_to_num(decode(format, np.arange(256, dtype=np.uint8)[None], 256), nan=np.inf)
    codes: Bytes = np.abs(values - normal_quantiles()[:, None] * _DEVIATIONS[format]).argmin(1).astype(np.uint8)
    return codes


def _scales(scales: NDArray[np.float32], layout: Layout, part: TensorInfo) -> Stored:
    shape = _like(scales.shape, layout, part)
    if part.format in FLOATS:
        return shape, float_bytes(scales, part.format)
    return shape, (np.round(np.log2(scales)) + 127).astype(np.uint8)  # a power of two, as E8M0


def _zeros(grid: tuple[int, ...], layout: Layout, part: TensorInfo, random: np.random.Generator, fixed: bool) -> Stored:
    offsets = np.zeros(grid, np.int64) if fixed else random.integers(-1, 1, grid, endpoint=layout.bits > 1)
    if not layout.zeros_are_packed:
        return _like(grid, layout, part), offsets.astype(np.int8)
    # Every scheme packs the zeros along the output.
    codes = (offsets.T + (1 << layout.bits - 1) - layout.zeros_less_one).astype(np.uint8)
    bits = np.unpackbits(codes[..., None], axis=-1, count=layout.bits, bitorder="little").reshape(len(codes), -1)
    packed = np.packbits(np.pad(bits, ((0, 0), (0, -bits.shape[1] % 32))), axis=-1, bitorder="little")
    words = np.ascontiguousarray(packed).view("<i4")
    words = words if layout.format in _BY_COLUMN else words.T
    return words.shape, words


def _like(grid: tuple[int, ...], layout: Layout, part: TensorInfo) -> tuple[int, ...]:
    """The shape of a grid of tiles, with the axes of length 1 that the source's part has or lacks."""
    if layout.tile == BY_TENSOR or (layout.squeezed and len(part.shape) == 1):
        return grid[: max(len(part.shape), len(grid) - 2)]
    return (grid[0], 1, grid[1], 1) if layout.squeezed and len(part.shape) == 4 else grid


def _words(count: int, layout: Layout) -> int:
    return -(-count * layout.bits // 32)


def is_symmetric(config: Mapping[str, Any]) -> bool:
    """Whether GPTQ's zeros are all the middle code, which kernels then do not read."""
    block = config.get("quantization_config")
    return not isinstance(block, Mapping) or block.get("sym") is not False
