"""Folds the tensors of a scheme that cannot be decoded, so that it gives one refusal and no knock-on faults."""

import re
from collections.abc import Mapping

from enginecheck.loader.checkpoint import TensorInfo
from enginecheck.loader.formats.types import FLOATS, FP8_TYPES, REFUSED, SAFETENSORS_BITS

_BANK = re.compile(r"(gate_up_proj|down_proj|gate_proj|up_proj)(?:_(.+))?")
_NO_PART = ("bias", "masked_bias", "position_ids", "num_batches_tracked")
_VALUES = ("weight", "qweight", "weight_packed", "blocks", "weight._data")

# The piece that gives an undeclared scheme away.
_SIGNS = {
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "weight_scale_2": "NVFP4",
    "weight_global_scale": "NVFP4",
    "biases": "MLX",
    "g_idx": "GPTQ",
    "qweight": "GPTQ or AWQ",
    "weight_packed": "PACKED_INT",
    "blocks": "MXFP4",
    "weight_scale_inv": "FP8",
}

Modules = dict[str, dict[str, TensorInfo]]
"""By the name of the float weight that they stand for: tensors, by the rest of their names."""


def quantised_modules(tensors: Mapping[str, TensorInfo]) -> Modules:
    """Every module that has a tensor that is not of floats, or a piece that only quantisation has."""
    modules: Modules = {}
    for name, info in tensors.items():
        module, nested, piece = name.partition(".weight.")
        module, _, piece = (module, "", f"weight.{piece}") if nested else name.rpartition(".")
        weight = f"{module}.weight"
        if bank := _BANK.fullmatch(piece):
            weight, piece = f"{module}.{bank[1]}", bank[2] or "weight"
        if piece not in _NO_PART:
            modules.setdefault(weight, {})[piece] = info
    return {
        weight: module
        for weight, module in modules.items()
        if any(info.format not in FLOATS or piece in _SIGNS for piece, info in module.items())
    }


def guess_scheme(module: Mapping[str, TensorInfo]) -> str | None:
    """The scheme that a module's pieces suggest. None for what is merely a tensor of integers."""
    values = _values(module)
    if values.format in FLOATS and "weight.absmax" not in module:
        return None
    if name := next((name for piece, name in _SIGNS.items() if piece in module), None):
        return name
    if values.format in FP8_TYPES:
        return "FP8"
    return "scaled integers" if any("scale" in piece for piece in module) else None


def fold_refused(tensors: dict[str, TensorInfo], modules: Modules, scheme: str, bits: int = 4) -> None:
    """Put one marked tensor in place of each module's pieces."""
    for weight, module in modules.items():
        values = _values(module)
        for info in module.values():
            del tensors[info.name]
        shape, size = _shape(module, values, bits), sum(info.nbytes for info in module.values())
        tensors[weight] = TensorInfo(weight, REFUSED + scheme, shape, values.file, values.offset, size, module)


def with_others(detail: str, count: int) -> str:
    """A refusal's detail, and how many more than the first of `count` tensors it stands for."""
    more = f"likewise {count - 1:,} more tensor{'s' if count > 2 else ''}" if count > 1 else ""
    return "; ".join(part for part in (detail, more) if part)


def _values(module: Mapping[str, TensorInfo]) -> TensorInfo:
    known = next((module[piece] for piece in _VALUES if piece in module), None)
    return known or max(module.values(), key=lambda info: info.nbytes)


def _shape(module: Mapping[str, TensorInfo], values: TensorInfo, bits: int) -> tuple[int, ...]:
    """A guess, which only serves to count parameters."""
    shape = values.shape
    if len(shape) < 2 or not (values.format in ("U8", "I32", "U32") or "weight.absmax" in module):
        return shape
    return (*shape[:-1], shape[-1] * SAFETENSORS_BITS[values.format] // bits)
