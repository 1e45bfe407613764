"""Folds each module of a decodable scheme into one tensor, and refuses what does not fit the scheme."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from operator import itemgetter

from enginecheck.loader.checkpoint import Checkpoint, TensorInfo
from enginecheck.loader.formats.layout import Layout, Layouts, Parts, Scheme
from enginecheck.loader.formats.parts import Fault, Fit, best_fit, values_of
from enginecheck.loader.formats.recipes import RENAMED
from enginecheck.loader.formats.refused import fold_refused, guess_scheme, with_others
from enginecheck.loader.formats.types import FLOATS, FP8_TYPES
from enginecheck.refusals import Format, MissingTensor, Program, Refusal, Shape, UnreadTensor

_SURE = frozenset(
    (
        *("qweight", "qzeros", "g_idx", "weight_packed", "weight_shape", "weight_scale", "weight_scale_inv", "blocks"),
        *("weight_scale_2", "weight_global_scale", "SCB", "weight.absmax", "weight.quant_map", "biases"),
    )
)
"""Pieces that only quantisation has. Models have float parameters with some of the other names."""
_PIECES = _SURE | {"weight", "scales", "scale", "qscale_weight", "weight_zero_point", "weight_g_idx"}
_PIECES |= {"weight_format", "pre_quant_scale"}
_BANK_PIECES = {
    bank + ending: (bank, piece)
    for bank in ("gate_up_proj", "down_proj", "up_proj")
    for ending, piece in (
        *(("", "weight"), ("_blocks", "blocks"), ("_scales", "scales"), ("_scale_inv", "weight_scale_inv")),
        *(("_scale", "weight_scale"), ("_weight_scale", "weight_scale"), ("_weight_scale_2", "weight_scale_2")),
    )
}
_MOST_ALIKE = 8
_FORMAT_AND_SHAPE = itemgetter(1, 2)
_LAYER = re.compile(r"(.*?\.)(\d{1,9})\.")


Module = dict[str, TensorInfo]


class Folding:
    """One pass over a checkpoint's modules. Those with the same layouts and shapes are judged once."""

    def __init__(self, checkpoint: Checkpoint, scheme: Scheme, layouts: Callable[[str], Layouts]) -> None:
        self._tensors, self._findings, self._config = checkpoint.tensors, checkpoint.findings, checkpoint.config or {}
        self._scheme, self._layouts = scheme, layouts
        self._fits: dict[tuple[object, ...], Fit] = {}
        self._faults: defaultdict[tuple[str, str], list[tuple[str, Refusal]]] = defaultdict(list)
        self._quantised: list[str] = []
        self._sound = 0

    def run(self) -> set[Layout]:
        """Fold every module and record the faults. Returns the layouts that are in use."""
        floats = []
        for modules, stacked in zip(self._modules(), (False, True), strict=True):
            for name, module in modules.items():
                weight = module.get("weight")
                # A bank without its float tensor is quantised, whichever of its parts are left.
                if (weight.format not in FLOATS if weight else stacked) or not _SURE.isdisjoint(module):
                    self._fold(name, module, stacked)
                elif weight and len(weight.shape) == 2:
                    floats.append(name)
        if self._scheme.strict:
            self._require_quantised(floats)
        self._report()
        return {fit.layout for fit in self._fits.values() if not fit.faults}

    def _modules(self) -> tuple[dict[str, Module], dict[str, Module]]:
        """Linear modules by their names, and banks of experts by those of their float tensors."""
        linear: defaultdict[str, Module] = defaultdict(dict)
        banks: defaultdict[str, Module] = defaultdict(dict)
        for name, info in self._tensors.items():
            module, _, piece = name.rpartition(".")
            if piece in _PIECES:
                linear[module][piece] = info
            elif piece in _BANK_PIECES:
                bank, piece = _BANK_PIECES[piece]
                banks[f"{module}.{bank}"][piece] = info
            elif ".weight." in name:  # bitsandbytes' parts
                module, _, piece = name.rpartition(".weight.")
                linear[module][f"weight.{piece}"] = info
        return linear, banks

    def _fold(self, name: str, module: Module, stacked: bool) -> None:
        layouts = self._layouts(name.rpartition(".")[0] if stacked else name)
        weight = name if stacked else f"{name}.weight"
        key = (id(layouts), stacked, *module, *map(_FORMAT_AND_SHAPE, module.values()))
        fit = self._fits.get(key)
        # Other makers' banks keep their scales in layouts of their own.
        if fit is None and layouts and (not stacked or _has_banks(layouts[0])):
            fit = self._fits[key] = best_fit(layouts, module, stacked)
        self._quantised.append(name)
        if fit is None or fit.faults:
            self._refuse(weight, module, layouts, fit, stacked)
            return
        parts, size, tensors = Parts({}, fit.layout), 0, self._tensors
        for role, piece in fit.roles:
            info = parts[role] = module[piece]
            size += info.nbytes
            if info.name != weight:
                del tensors[info.name]
        values = parts["values"]
        tensors[weight] = TensorInfo(weight, fit.layout.name, fit.shape, values.file, values.offset, size, parts)
        self._sound += 1

    def _refuse(self, weight: str, module: Module, layouts: Layouts, fit: Fit | None, stacked: bool) -> None:
        if module.keys() == {"weight"}:
            unpacked = [format for each in layouts if not each.packed for format in values_of(each)[1].formats]
            if module["weight"].format not in (*FP8_TYPES, *unpacked):
                return  # merely a matrix of integers, which is refused by its format
        guess = guess_scheme(module) or self._scheme.name
        if not layouts:
            why = f"{weight} is stored as {guess}, but {self._scheme.key} leaves it in floats"
            self._faults["kept", ""].append((weight, Program(why, code="quant.contradiction", key=weight)))
        elif fit is None:
            self._faults["bank", ""].append((weight, Format(weight, f"stacked {guess}", code="quant.scheme")))
        else:
            for fault in fit.faults:
                alike = fault.what, "any" if fault.what == "shape" else fault.piece
                self._faults[alike].append((weight, _refusal(fault, fit, weight, module, stacked)))
        fold_refused(self._tensors, {weight: module}, guess, fit.layout.bits if fit else 8)

    def _require_quantised(self, floats: list[str]) -> None:
        """Refuse float matrices where the reference would look for quantised ones, and start from random values.

        Only the model's code says which modules are linear. These surely are: the head, and in the stacks of layers
        that are quantised, the projections and whatever is named like a quantised module.
        """
        quantised = self._quantised
        kinds = {name.rpartition(".")[2] for name in quantised}
        in_use = cache(lambda stack: not quantised or any(name.startswith(stack) for name in quantised))
        text = self._config.get("text_config")
        depth = (text if isinstance(text, Mapping) else self._config).get("num_hidden_layers")
        for name in floats:
            kind, layer = name.rpartition(".")[2], _LAYER.match(name)
            if kind != "lm_head" and not (layer and (kind in kinds or kind.endswith("_proj")) and in_use(layer[1])):
                continue
            if layer and isinstance(depth, int) and int(layer[2]) >= depth:
                continue  # a draft layer, which the reference does not build
            if self._layouts(name) and all(self._layouts(name.replace(*pair)) for pair in RENAMED):
                weight = f"{name}.weight"
                why = f"{weight} is stored as floats, but {self._scheme.key} says {self._scheme.name}"
                self._faults["floats", ""].append((weight, Program(why, code="quant.contradiction", key=weight)))

    def _report(self) -> None:
        for (what, piece), faults in self._faults.items():
            weight, first = faults[0]
            if what == "missing" and "scale" in piece and self._scheme.name == "FP8" and not self._sound:
                detail = with_others(f"without its scales, {first.key}", len(faults))
                self._findings.refuse(Format(weight, "FP8", code="quant.no-scales", detail=detail))
            elif len(faults) > _MOST_ALIKE or not piece:
                self._findings.refuse(replace(first, detail=with_others(first.detail, len(faults))))
            else:
                self._findings.refusals += [refusal for _, refusal in faults]


def _has_banks(layout: Layout) -> bool:
    return bool(layout.banks) or layout.format == "MXFP4" or "_inv" in layout.scale


def _refusal(fault: Fault, fit: Fit, weight: str, module: Module, stacked: bool) -> Refusal:
    scheme, info = fit.layout.name, module.get(fault.piece)
    if info is None:
        piece = fault.piece if fit.layout.banks else fault.piece.removeprefix("weight_")
        name = f"{weight}_{piece}" if stacked else weight[: -len("weight")] + fault.piece
        name = weight if fault.piece == "weight" else name
        return MissingTensor(name, code="quant.missing-part", detail=f"{scheme} needs it")
    if fault.what == "stray":
        return UnreadTensor(info.name, code="quant.stray-part", detail=f"{scheme}, as declared, has no such part")
    if fault.what == "state":
        detail = f"{scheme} needs JSON with this quant_type, a known blocksize, and a shape whose rows are whole bytes"
        return Format(info.name, info.format, code="quant.part-format", detail=detail)
    if fault.part is None:
        tiles = f" in tiles of {list(fit.layout.tile)}" if fault.what == "tiling" else ""
        detail = f"{scheme} has no layout for the shape {list(fit.shape)}{tiles}"
        return Format(info.name, info.format, code="quant.part-format", detail=detail)
    if fault.what == "format":
        detail = f"{scheme} needs {' or '.join(fault.part.formats)}"
        return Format(info.name, info.format, code="quant.part-format", detail=detail)
    values = module[values_of(fit.layout)[0]]
    detail = "" if values is info else f"to fit {values.name} of {list(values.shape)} in {scheme}"
    return Shape(info.name, fault.part.shapes[0], info.shape, code="quant.part-shape", detail=detail)
