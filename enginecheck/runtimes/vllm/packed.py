"""The Tensors account for what vLLM loads and the builtin engine does not: FP4 weights and static input scales."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.layout import Layout
from enginecheck.loader.formats.parts import tiles
from enginecheck.loader.formats.refused import with_others
from enginecheck.loader.formats.types import REFUSED
from enginecheck.refusals import Format, MissingTensor, Program, Refusal, Shape, UnreadTensor
from enginecheck.runtimes.vllm.model import VllmModel

_E4M3, _EXPONENTS = ("F8_E4M3",), ("U8", "F8_E8M0")
_FLOATS = ("F32", "BF16", "F16")

Pieces = dict[str, tuple[tuple[str, ...], tuple[int, ...]]]
"""By the last piece of a tensor's name: its formats and its shape."""


def packed_refusals(model: VllmModel) -> list[Refusal]:
    """One refusal for each kind of fault. The loader has done this for the schemes that it decodes."""
    tensors, declared = model.examined.traced.tensors, model.declared or {}
    if not any(each.code == "quant.scheme" for each in model.examined.findings.refusals):
        return []
    faults: dict[str, list[Refusal]] = {}
    for name, shape in model.plan.graph.weights.items():
        if info := tensors.get(name):
            for fault in _faults(info, declared.get(name), tuple(map(int, shape)), model):
                faults.setdefault(fault.code, []).append(fault)
    return [replace(each[0], detail=with_others(each[0].detail, len(each))) for each in faults.values()]


def missing_input_scales(model: VllmModel) -> list[Refusal]:
    """vLLM starts without one that the config promises, and scales the input by whatever was in memory."""
    tensors, stored = model.examined.traced.tensors, model.examined.checkpoint.activation_scales
    modules = {name.rpartition(".")[0] for name in stored if "input" in name or "activation" in name}
    missing = [
        f"{module}.input_scale"
        for name in model.layouts
        if name in tensors and name.endswith(".weight")
        if (module := tensors[name].name.removesuffix(".weight")) not in modules and _is_static(model, module)
    ]
    detail = with_others("vLLM needs it to quantise the input", len(missing))
    return [MissingTensor(name, code="vllm.input-scale", detail=detail) for name in missing[:1]]


def _is_static(model: VllmModel, module: str) -> bool:
    block = model.block[1]
    if model.method == "modelopt":
        listed = block.get("quantized_layers")
        while isinstance(listed, Mapping) and module and module not in listed:  # a layer's experts are listed as one
            module = module.rpartition(".")[0]
        own = listed.get(module, block) if isinstance(listed, Mapping) else block
        return str(own.get("quant_algo")).upper() in ("FP8", "NVFP4")
    if model.method == "compressed-tensors" and isinstance(groups := block.get("config_groups"), Mapping):
        inputs = [group.get("input_activations") for group in groups.values()]
        return all(each and each.get("dynamic", False) is not True for each in inputs)
    return model.method == "fp8" and block.get("activation_scheme") == "static"


def _faults(info: TensorInfo, layout: Layout | None, shape: tuple[int, ...], model: VllmModel) -> Iterator[Refusal]:
    key, stored = model.block[0], info.parts if info.format.startswith(REFUSED) else None
    if not (layout and stored):
        if layout or stored:
            why = (
                f"is stored as floats, but {key} says {layout.format}"
                if layout
                else f"is quantised, but {key} leaves it in floats"
            )
            yield Program(f"{info.name} {why}", code="quant.contradiction", key=info.name)
        return
    wanted = _pieces(layout, *shape, model.method == "modelopt") if len(shape) == 2 else None
    if not wanted:
        why = f"enginecheck cannot account for the parts of {info.name} in {layout.format}"
        yield Program(why, code="vllm.unverified", key=key)
        return
    for piece in stored.keys() - wanted.keys():
        yield UnreadTensor(stored[piece].name, code="quant.stray-part", detail=f"{layout.format} has no such part")
    for piece, (formats, expected) in wanted.items():
        if not (part := stored.get(piece)):
            name = info.name.removesuffix("weight") + piece
            yield MissingTensor(name, code="quant.missing-part", detail=f"{layout.format} needs it")
        elif part.format not in formats:
            yield Format(part.name, part.format, code="quant.part-format", detail=f"{layout.format} needs {formats[0]}")
        elif part.shape != expected and not (formats == _FLOATS and prod(part.shape) == prod(expected)):
            yield Shape(part.name, expected, part.shape, code="quant.part-shape")


def _pieces(layout: Layout, rows: int, columns: int, modelopt: bool) -> Pieces | None:
    scales = tiles(rows, layout.tile[0]), tiles(columns, layout.tile[1])
    nibbles: Pieces = {"weight" if modelopt else "weight_packed": (("U8",), (rows, columns // 2))}
    if layout.format == "NVFP4":
        overall = "weight_scale_2" if modelopt else "weight_global_scale"
        return nibbles | {"weight_scale": (_E4M3, scales), overall: (_FLOATS, (1,))}
    if layout.format == "MXFP4" and not modelopt:
        return nibbles | {"weight_scale": (_EXPONENTS, scales)}
    if layout.format in ("FP8", "MXFP8"):
        formats = _FLOATS if layout.format == "FP8" else _EXPONENTS
        return {"weight": (_E4M3, (rows, columns)), "weight_scale": (formats, scales)}
    return None
