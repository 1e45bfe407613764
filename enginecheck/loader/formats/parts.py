"""The tensors that each layout stores for one module, and how the stored ones differ from them."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from enginecheck.loader.checkpoint import TensorInfo
from enginecheck.loader.formats.layout import BY_TENSOR, Layout, Layouts
from enginecheck.loader.formats.types import FLOATS, FP8_TYPES, SAFETENSORS_BITS, STACKED

Dims = tuple[int, ...]
Module = Mapping[str, TensorInfo]
"""A module's tensors, by the last piece of their names."""

_WORDS = ("I32",)
_DEEPSEEK_SCALES = ("weight_scale_inv", "scale")
_EXPONENTS = ("U8", "F8_E8M0")
_INDICES = ("I32", "I64")


class StoredPart(NamedTuple):
    """One expected tensor. The first of `shapes` is the usual one; with none, any shape will do."""

    role: str
    formats: tuple[str, ...]
    shapes: tuple[Dims, ...] = ()
    optional: bool = False


class Fault(NamedTuple):
    """A part that is "missing", is "stray", or has the wrong "rank", "tiling", "format", "shape" or "state"."""

    what: str
    piece: str
    part: StoredPart | None = None


class Fit(NamedTuple):
    """How a module fits a layout. `shape` is that of the float weight, and `roles` pairs each role with its piece."""

    layout: Layout
    shape: Dims
    roles: tuple[tuple[str, str], ...]
    faults: tuple[Fault, ...]


def best_fit(layouts: Layouts, module: Module, stacked: bool) -> Fit:
    """The first of the layouts with the fewest faults. A `stacked` module is a bank of experts."""
    return min((_fit(layout, module, stacked) for layout in layouts), key=lambda fit: len(fit.faults))


def values_of(layout: Layout) -> tuple[str, StoredPart]:
    """The piece that holds the values, and its formats."""
    if layout.format == "MXFP4":
        return "blocks", StoredPart("values", ("U8",))
    if layout.format == "MLX":
        return "weight", StoredPart("values", ("U32",))
    if layout.format == "BNB_4BIT":  # FSDP needs the bytes to pass for floats
        return "weight", StoredPart("values", ("U8", "I8", *FLOATS))
    if layout.floats:
        formats = ("I8", "U8") if layout.scale in _DEEPSEEK_SCALES else ("U8",)
        return layout.values or "weight", StoredPart("values", formats)
    if layout.packed:
        return "weight_packed" if layout.format == "PACKED_INT" else "qweight", StoredPart("values", _WORDS)
    return "weight", StoredPart("values", FP8_TYPES if layout.format == "FP8" else ("I8",))


def _fit(layout: Layout, module: Module, stacked: bool) -> Fit:
    piece, values = values_of(layout)
    if piece not in module:
        return Fit(layout, (), (), (Fault("missing", piece),))
    stored = module[piece].shape
    rank = 4 if layout.format == "MXFP4" else 3 if stacked or (layout.format == "MLX" and len(stored) == 3) else 2
    if len(stored) != rank or 0 in stored:
        return Fit(layout, stored, (), (Fault("rank", piece),))
    if layout.format == "BNB_4BIT" and not layout.shape:
        return Fit(layout, stored, (), (Fault("state" if layout.state in module else "missing", layout.state),))
    if stacked and layout.banks:
        layout = layout._replace(label=layout.banks, tile=layout.tile[::-1])
    shape, expected = (_EXPECTED.get(layout.name) or _EXPECTED.get(layout.format, _row_major))(layout, stored, module)
    expected[piece] = expected[piece]._replace(formats=values.formats)
    faults = [Fault("stray", name) for name in module if name not in expected]
    for name, part in expected.items():
        if name not in module:
            faults += [] if part.optional else [Fault("missing", name)]
        elif module[name].format not in part.formats:
            faults.append(Fault("format", name, part))
        elif module[name].shape not in part.shapes and not faults:  # after another fault, it may be a knock-on
            faults.append(Fault("shape", name, part))
    if not faults and _badly_ragged(layout, shape):
        faults.append(Fault("tiling", piece))
    roles = tuple((part.role, name) for name, part in expected.items() if name in module)
    return Fit(layout, shape, roles, tuple(faults))


def _badly_ragged(layout: Layout, shape: Dims) -> bool:
    """Whether the last tile is cut short where the scheme's own readers do not allow it."""
    ragged = [side for size, side in zip(shape[-2:], layout.tile, strict=True) if side and size % side]
    if layout.scale in _DEEPSEEK_SCALES:  # their kernels take only powers of two, and other code spreads tiles evenly
        return any(side.bit_count() > 1 for side in ragged)
    return bool(ragged) and 1 in layout.tile and layout.format not in ("GPTQ", "BNB_4BIT")


def _row_major(layout: Layout, stored: Dims, module: Module) -> tuple[Dims, dict[str, StoredPart]]:
    """FP8, FP4 and the integers of compressed-tensors and bitsandbytes."""
    *bank, rows, width = stored
    columns = _packed_columns(layout, width, module) if layout.packed else width * 2 if layout.floats else width
    shape = (*bank, rows, columns)
    down, across = tiles(rows, layout.tile[0]), tiles(columns, layout.tile[1])
    grids: tuple[Dims, ...] = ((*bank, down, across),)
    if layout.tile == BY_TENSOR:
        grids = ((*bank, 1), tuple(bank), *grids)
    elif layout.squeezed:
        grids += ((down,) if across == 1 else (down, across), (down, 1, across, 1))
    expected = {
        values_of(layout)[0]: StoredPart("values", (), (stored,)),
        layout.scale: StoredPart("scales", _scale_formats(layout), grids),
    }
    if layout.overall:
        expected[layout.overall] = StoredPart("overall", FLOATS, ((), (1,)))
    if layout.state:
        expected[layout.state] = StoredPart("state", ("U8",), ((),))
    if layout.packed:
        expected["weight_shape"] = StoredPart("shape", _INDICES, ((len(shape),),))
    if layout.zeros and layout.zeros_are_packed:
        expected["weight_zero_point"] = StoredPart("zeros", _WORDS, ((_words(rows, layout.bits), across),))
    elif layout.zeros:
        expected["weight_zero_point"] = StoredPart("zeros", ("I8",), grids)
    if layout.reordered:
        expected["weight_g_idx"] = StoredPart("order", _INDICES, ((columns,),))
    return shape, expected


def _scale_formats(layout: Layout) -> tuple[str, ...]:
    if layout.scale in _DEEPSEEK_SCALES:
        return (*FLOATS, *_EXPONENTS)
    if layout.format == "PACKED_NVFP4":
        return ("F8_E4M3",)
    return _EXPONENTS if layout.name in ("PACKED_MXFP4", "MXFP8") else FLOATS


def _packed_columns(layout: Layout, words: int, module: Module) -> int:
    """The last word of a row may be part empty; the number of groups then gives the width."""
    most, scales = words * 32 // layout.bits, module.get(layout.scale)
    columns = scales.shape[-1] * layout.tile[1] if scales and scales.shape else 0
    return columns if columns and _words(columns, layout.bits) == words else most


def _column_major(layout: Layout, stored: Dims, module: Module) -> tuple[Dims, dict[str, StoredPart]]:
    """GPTQ packs the values along the input and AWQ along the output. Both pack the zeros along the output."""
    if layout.format == "GPTQ":
        rows, columns = stored[1], stored[0] * 32 // layout.bits
    else:
        rows, columns = stored[1] * 32 // layout.bits, stored[0]
    groups = tiles(columns, layout.tile[1])
    expected = {
        "qweight": StoredPart("values", (), (stored,)),
        "scales": StoredPart("scales", FLOATS, ((groups, rows),)),
        "qzeros": StoredPart("zeros", _WORDS, ((groups, _words(rows, layout.bits)),)),
    }
    if layout.format == "GPTQ":
        expected["g_idx"] = StoredPart("order", _INDICES, ((columns,),), optional=not layout.reordered)
    return (rows, columns), expected


def _mxfp4(layout: Layout, stored: Dims, module: Module) -> tuple[Dims, dict[str, StoredPart]]:
    experts, rows, blocks, _ = stored
    expected = {
        "blocks": StoredPart("values", (), ((experts, rows, blocks, 16),)),
        "scales": StoredPart("scales", ("U8",), ((experts, rows, blocks),)),
    }
    return (experts, rows, blocks * 32), expected


def _stacked(layout: Layout, stored: Dims, module: Module) -> tuple[Dims, dict[str, StoredPart]]:
    """One scale serves a whole bank. NVFP4 also has its groups, which run down the columns, as do its bytes' halves."""
    experts, rows, columns = stored
    expected = {"weight": StoredPart("values", (), (stored,))}
    expected[layout.overall or layout.scale] = StoredPart("overall" if layout.overall else "scales", FLOATS, ((), (1,)))
    if not layout.floats:
        return stored, expected
    expected[layout.scale] = StoredPart("scales", ("F8_E4M3",), ((experts, tiles(2 * rows, layout.tile[0]), columns),))
    return (experts, 2 * rows, columns), expected


def _mlx(layout: Layout, stored: Dims, module: Module) -> tuple[Dims, dict[str, StoredPart]]:
    *outer, words = stored
    groups = tiles(words * 32 // layout.bits, layout.tile[1])
    columns, grid = groups * layout.tile[1], ((*outer, groups),)
    expected = {
        "weight": StoredPart("values", (), ((*outer, _words(columns, layout.bits)),)),
        "scales": StoredPart("scales", ("U8",) if layout.floats else FLOATS, grid),
    }
    return (*outer, columns), expected | ({} if layout.floats else {"biases": StoredPart("biases", FLOATS, grid)})


def _bitsandbytes(layout: Layout, stored: Dims, module: Module) -> tuple[Dims, dict[str, StoredPart]]:
    (block, nested), count = layout.blocks, prod(layout.shape)
    size, scales = SAFETENSORS_BITS.get(module["weight"].format, 8), tiles(count, block)
    expected = {
        "weight": StoredPart("values", (), ((count * 4 // size, 1),) if not count * 4 % size else ((0, 1),)),
        "weight.absmax": StoredPart("absmax", ("U8",) if nested else ("F32",), ((scales,),)),
        "weight.quant_map": StoredPart("codebook", FLOATS, ((16,),)),
        layout.state: StoredPart("state", ("U8",), ((module[layout.state].nbytes,),)),
    }
    if nested:
        expected["weight.nested_absmax"] = StoredPart("scale scales", ("F32",), ((tiles(scales, nested),),))
        expected["weight.nested_quant_map"] = StoredPart("scale codebook", ("F32",), ((256,),))
    return layout.shape, expected


_EXPECTED = {"GPTQ": _column_major, "AWQ": _column_major, "MXFP4": _mxfp4, "MLX": _mlx, "BNB_4BIT": _bitsandbytes}
_EXPECTED |= dict.fromkeys(STACKED, _stacked)


def tiles(size: int, side: int) -> int:
    """How many tiles cover one side of a matrix."""
    return -(-size // side) if side else 1


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)
