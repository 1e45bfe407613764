"""Which module of kernels reads a matrix, and the bytes that it reads.

Floats and ggml blocks are read as they are stored. A matrix of FP8, GPTQ, AWQ or packed integers lies in several
tensors, which are joined into blocks: a scale, an offset, and the values in as many bits as before.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.loader.formats.scaled import Scaled
from enginecheck.loader.formats.types import FLOATS, GGML_BY_NAME, SPECIALISED
from enginecheck.loader.stored import Stored

BLOCKS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4")
JOINED_BITS = {"F8_E4M3": 8, "F8_E5M2": 8, "Int8": 8, "Int4": 4}
JOINED_BLOCKS = (128, 64, 32)


class DeviceFormat(NamedTuple):
    """A `Format` of formats.cuh, which has `block` values in `size` bytes. A thread decodes `unit` values at once."""

    element: str
    block: int
    size: int
    unit: int


DEVICE_FORMATS = {
    **{name: DeviceFormat(*GGML_BY_NAME[name], 16) for name in BLOCKS},
    **{name: DeviceFormat(name, 8, 8 * GGML_BY_NAME[name].size, 8) for name in FLOATS},
    **{f"Single<{name}>": DeviceFormat(*GGML_BY_NAME[name], 1) for name in FLOATS},
    **{
        f"Joined<{name}, {block}>": DeviceFormat(name, block, 8 + block * bits // 8, 16)
        for name, bits in JOINED_BITS.items()
        for block in JOINED_BLOCKS
    },
}


def module_of(matrix: Stored) -> str:
    """The matrix's key in DEVICE_FORMATS, or "" if it has none."""
    if matrix.format in SPECIALISED:
        return ""
    if not isinstance(matrix, Scaled):
        name = f"Single<{matrix.format}>" if matrix.columns % 8 else matrix.format
    else:
        stored = matrix.parts["values"].format
        element = f"Int{matrix.layout.bits}" if matrix.layout.packed else "Int8" if stored == "I8" else stored
        tile = min(matrix.layout.tile[1], matrix.columns)
        block = next((size for size in JOINED_BLOCKS if matrix.columns % size == tile % size == 0), None)
        name = f"Joined<{element}, {block}>" if matrix.order is None else ""
    return name if name in DEVICE_FORMATS else ""


def row_bytes(matrix: Stored) -> int:
    format = DEVICE_FORMATS[module_of(matrix)]
    return matrix.columns // format.block * format.size


def device_bytes(matrix: Stored) -> NDArray[np.uint8] | None:
    """The matrix as its kernels read it. This may be a copy, and so is meant for a band of rows."""
    if not isinstance(matrix, Scaled):
        return matrix.raw
    element, block, size, _ = DEVICE_FORMATS[module_of(matrix)]
    index, count = matrix.index(slice(None)), matrix.columns // block
    tiles = np.arange(count) * block // min(matrix.layout.tile[1] or matrix.columns, matrix.columns)
    scales = matrix.scales(slice(None))[:, tiles]
    lows = np.zeros_like(scales)
    codes: NDArray[np.integer]
    with np.errstate(all="ignore"):
        if matrix.format == "FP8":
            codes = matrix.parts["values"].raw[index].reshape(matrix.rows, count, block)
            if element == "F8_E4M3":  # the kernel reads these bits as a float16, which has another bias and another NaN
                scales = np.where((codes & 0x7F).max(-1) == 0x7F, np.float32("nan"), scales * 256)
        else:  # the kernel takes `middle` from each unsigned code
            middle = 1 << JOINED_BITS[element] - 1
            shift = middle if matrix.format == "PACKED_INT" else 0  # its values are signed
            codes = (matrix.values(index) + shift).astype(np.uint8).reshape(matrix.rows, count, block)
            zeros = matrix.zeros(index)
            lows = scales * (middle - shift - (0 if zeros is None else zeros[:, tiles]))
    if element == "Int4":
        halves = codes.reshape(matrix.rows, count, -1, 2, 16)
        codes = halves[..., 0, :] | halves[..., 1, :] << 4
    out = np.empty((matrix.rows, count, size), np.uint8)
    out[..., :8] = np.ascontiguousarray(np.stack([scales, lows], -1), np.float32).view(np.uint8)
    out[..., 8:] = codes.reshape(matrix.rows, count, -1)
    return out.reshape(matrix.rows, -1)
