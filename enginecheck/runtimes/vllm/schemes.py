"""Whether vLLM has kernels for a checkpoint's quantisation. These rules were read from its code, not run."""

from collections.abc import Iterator, Mapping
from typing import Any

from enginecheck.loader.formats.layout import Layout
from enginecheck.loader.formats.types import SPECIALISED
from enginecheck.refusals import Program, Refusal
from enginecheck.refusals.words import shown
from enginecheck.runtimes.vllm.model import VllmModel
from enginecheck.runtimes.vllm.packed import missing_input_scales, packed_refusals
from enginecheck.runtimes.vllm.pinned import VLLM
from enginecheck.runtimes.vllm.rules import require_capability

# The methods that have rules here, with the keys for which vLLM has no default. "a|b" is either.
_REQUIRED = {
    "awq": ("bits|w_bit", "group_size|q_group_size", "zero_point"),
    "compressed-tensors": (),
    "fp8": ("activation_scheme",),
    "gptq": ("bits", "group_size", "desc_act", "sym"),
    "modelopt": ("quant_algo",),
    "mxfp4": (),
}
_OTHERS = ("auto-round", "experts_int8", "humming", "inc", "moe_wna16", "mxfp8", "quark", "torchao")  # vLLM has them
_DEPRECATED = ("fbgemm_fp8", "fp_quant")
_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4", "MXFP8", "MIXED_PRECISION")
_METHODS_OF = {
    "PACKED_NVFP4": ("compressed-tensors", "modelopt"),
    "PACKED_MXFP4": ("compressed-tensors",),
    "MXFP8": ("compressed-tensors", "modelopt"),
}
_GROUPS = (0, 32, 64, 128)  # 0 is a whole row


def scheme_refusals(model: VllmModel) -> list[Refusal]:
    """For a checkpoint that is quantised, or says so."""
    (key, block), method = model.block, model.method
    if not block:
        why = "vLLM reads the quantisation from quantization_config, which config.json lacks"
        advice = "Copy the quantiser's settings into config.json as `quantization_config`, with their `quant_method`."
        return [Program(why, code="vllm.scheme", advice=advice)]
    if method in _DEPRECATED:
        return [
            Program(f"{VLLM} takes {method} only with --allow-deprecated-quantization", code="vllm.scheme", key=key)
        ]
    if method not in (*_REQUIRED, *_OTHERS):
        return [Program(f"{VLLM} has no quantisation method {shown(method, 40)!r}", code="vllm.scheme", key=key)]
    if method in _OTHERS or model.declared is None:
        return [_unverified(f"this form of {method}", key)]
    found: list[Refusal] = []
    for names in (each.split("|") for each in _REQUIRED[method]):
        if not block.keys() & names:
            advice = "Set `KEY` in config.json to the value that the model was quantised with."
            found.append(
                Program(
                    f"vLLM has no default for {names[0]}", code="vllm.scheme", key=f"{key}.{names[0]}", advice=advice
                )
            )
    layouts = set(model.layouts.values())
    found += [Program(why, code="vllm.scheme", key=key) for why in dict.fromkeys(_faults(model, layouts))]
    found += [_unverified(what, key) for what in dict.fromkeys(_doubts(model, layouts))]
    for layout in sorted(layouts):
        found += require_capability(model, _capability(model, layout), f"{layout.name} by {method}", key)
    return found or packed_refusals(model) or missing_input_scales(model)


def _unverified(what: str, key: str) -> Refusal:
    return Program(f"enginecheck has no rules for {what} in {VLLM}", code="vllm.unverified", key=key)


def _capability(model: VllmModel, layout: Layout) -> int:
    if layout.format.endswith("MXFP4") or (model.method == "modelopt" and layout.format != "PACKED_NVFP4"):
        return 80
    return 90 if layout.format == "PACKED_INT" and layout.bits == 8 and layout.zeros else 0


def _faults(model: VllmModel, layouts: set[Layout]) -> Iterator[str]:
    """What vLLM is known to refuse, or to misread."""
    block, method = model.block[1], model.method
    if model.dtype == "f32":
        yield f"{model.family} needs float32 on a GPU without bfloat16, and quantised kernels take only 16 bits"
    if method == "gptq" and block.get("sym") is False:
        yield "vLLM takes only symmetric GPTQ"
    if method == "fp8" and block.get("weight_block_size") and block.get("activation_scheme") == "static":
        yield "vLLM takes FP8 in blocks only with dynamic activations"
    if method == "modelopt" and (algorithm := str(block.get("quant_algo", "FP8")).upper()) not in _MODELOPT:
        yield f"vLLM has no ModelOpt algorithm {shown(algorithm, 40)}"
    for layout in sorted(layouts):
        if layout.reordered and layout.tile[1]:
            yield "vLLM no longer takes groups whose columns are reordered by activation"
        if layout.format == "GPTQ" and layout.bits not in (4, 8):
            yield f"vLLM takes GPTQ of 4 or 8 bits, not {layout.bits}"
        if layout.format == "GPTQ" and layout.tile[1] not in _GROUPS:
            yield f"vLLM takes GPTQ in groups of 32, 64 or 128, or by row, not in groups of {layout.tile[1]}"
        if layout.format == "AWQ" and layout.bits != 4:
            yield f"vLLM takes AWQ of 4 bits, not {layout.bits}"
        if layout.format == "PACKED_INT" and layout.packed and not layout.tile[0]:
            yield "vLLM takes packed integers by group or by row, not with one scale"
    for fused in model.splits:
        if len({model.layouts.get(split.names[0]) for split in fused}) > 1:
            yield "vLLM fuses q, k and v, and gate and up, so they must be quantised alike"


def _doubts(model: VllmModel, layouts: set[Layout]) -> Iterator[str]:
    """What only some of its kernels take, or may read in another way."""
    block, method = model.block[1], model.method
    for key, usual in (("version", "gemm"), ("checkpoint_format", "gptq"), ("format", method), ("pack_dtype", "int32")):
        if method in ("awq", "gptq") and str(block.get(key) or usual).lower() not in (usual, method, "gemm"):
            yield f"{method} with the {key} {shown(block[key], 40)}"
    if method == "mxfp4" and model.family != "gpt_oss":
        yield "mxfp4 outside gpt_oss"
    for layout in sorted(layouts):
        if layout.name in SPECIALISED and method not in _METHODS_OF.get(layout.name, ()):
            yield f"{layout.name} by {method}"
        if layout.format == "PACKED_INT" and (layout.bits not in (4, 8) or layout.tile[1] not in _GROUPS):
            yield f"integers of {layout.bits} bits" + f" in groups of {layout.tile[1]}" * bool(layout.tile[1])
        if method == "fp8" and layout.name not in SPECIALISED and not _is_plain_fp8(model, layout):
            yield f"FP8 with {layout.scale} in tiles of {list(layout.tile)}"
    if method == "compressed-tensors":
        groups = block.get("config_groups")
        yield from filter(None, map(_odd_group, groups.values() if isinstance(groups, Mapping) else ()))


def _is_plain_fp8(model: VllmModel, layout: Layout) -> bool:
    """Blocks have a weight_scale_inv, and without weight_block_size vLLM looks for one weight_scale."""
    if not model.examined.checkpoint.tensors:
        return True
    blocks = bool(model.block[1].get("weight_block_size"))
    return layout.scale == "weight_scale_inv" if blocks else (layout.scale, layout.tile) == ("weight_scale", (0, 0))


def _odd_group(group: Any) -> str | None:
    """vLLM has kernels for weights alone, and for activations of the weights' own type in 8 bits or FP4."""
    weights, inputs = (group.get(key) or {} for key in ("weights", "input_activations"))
    if not (isinstance(weights, Mapping) and isinstance(inputs, Mapping)) or group.get("output_activations"):
        return "quantised outputs"
    kinds = [(each.get("type", "int"), each.get("num_bits", 8)) for each in (weights, inputs) if each]
    if inputs and (kinds[0] != kinds[-1] or kinds[0] not in (("int", 8), ("float", 8), ("float", 4))):
        return "weights of {}{} with activations of {}{}".format(*(shown(each, 10) for each in (*kinds[0], *kinds[-1])))
    return None
