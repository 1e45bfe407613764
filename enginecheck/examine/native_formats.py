"""The form in which the native backend holds a matrix of a quantisation scheme. It imports no NumPy."""

from collections import Counter
from collections.abc import Iterable
from math import prod

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.layout import Layout, Parts
from enginecheck.loader.formats.parts import tiles
from enginecheck.loader.formats.types import STACKED

_INTEGERS = ("GPTQ", "AWQ", "PACKED_INT", "MLX", "BNB_INT8")


def has_signed_bytes(layout: Layout) -> bool:
    return layout.format in ("PACKED_INT", "BNB_INT8") and not layout.packed


def native_codes(layout: Layout, values: str, columns: int) -> str | None:
    """The kernels' format for its codes, which are stored as `values`; None if NumPy must multiply by it."""
    group, small = layout.tile[1], layout.floats and layout.bits == 4
    if columns % 32 or (0 < group < columns and (group & group - 1 or group < (16 if small else 32))):
        return None
    if layout.floats:
        return "E4M3" if not small else "SPLIT_E2M1" if group == 16 else "E2M1"
    if layout.format in _INTEGERS:
        return "NIBBLES" if layout.bits <= 4 and not has_signed_bytes(layout) else "BYTES"
    return "CODEBOOK" if layout.format == "BNB_4BIT" else "E4M3" if values == "F8_E4M3" else None


def native_bytes(layout: Layout, shape: tuple[int, ...]) -> int:
    """Its codes, widened to 4 or 8 bits, with a scale and any offset for each group of each row; 0 without a kernel."""
    if layout.name in STACKED:
        layout, shape = layout._replace(tile=layout.tile[::-1]), (*shape[:-2], shape[-1], shape[-2])
    codes = layout.format != "MXFP4" and native_codes(layout, "F8_E4M3", shape[-1])
    if not codes:
        return 0
    scale = 4 if layout.format.startswith("BNB") or (layout.format == "FP8" and layout.scale_bytes == 4) else 2
    offset = 2 * (layout.zeros or (layout.format == "MLX" and not layout.floats))
    row = shape[-1] // (2 if codes not in ("BYTES", "E4M3") else 1)
    return prod(shape[:-1]) * (row + tiles(shape[-1], layout.tile[1]) * (scale + offset))


def widening(infos: Iterable[TensorInfo]) -> int:
    """How many more bytes these tensors take in that form than in the file."""
    alike = Counter((info.parts.layout, info.shape, info.nbytes) for info in infos if isinstance(info.parts, Parts))
    return sum(count * max(native_bytes(layout, shape) - size, 0) for (layout, shape, size), count in alike.items())
