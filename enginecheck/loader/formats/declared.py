"""Finds the quantisation scheme that a checkpoint declares, in its config or in a file beside it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.formats import methods, mlx, mlx_layout
from enginecheck.loader.formats.auto_round import auto_round
from enginecheck.loader.formats.bitsandbytes import bitsandbytes
from enginecheck.loader.formats.compressed import compressed_tensors
from enginecheck.loader.formats.layout import Invalid, Scheme, Unsupported
from enginecheck.loader.formats.quant_config import QuantConfig
from enginecheck.refusals import Findings, Program

INVALID = "invalid"
"""The name of a scheme whose block has already been refused."""

_METHODS: dict[str, Callable[[QuantConfig], Scheme]] = {
    "auto-round": auto_round,
    "awq": methods.awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": methods.fbgemm_fp8,
    "fp8": methods.fp8,
    "gptq": methods.gptq,
    "MLX": mlx.mlx,
    "modelopt": methods.modelopt,
    "mxfp4": methods.mxfp4,
    "mxfp8": methods.mxfp8,
}
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def declared_scheme(checkpoint: Checkpoint, blocks: Mapping[str, object], floats_only: bool) -> Scheme | None:
    """The scheme of the first of the config's `blocks`, or else of a side file. Faults in it go to the findings."""
    config, findings = checkpoint.config or {}, checkpoint.findings
    key, values = next(iter(blocks.items()), ("", None))
    own = next((each for name, each in blocks.items() if name.endswith("quantization")), None)
    found, method, block = Findings(), "", None
    try:
        if isinstance(own, Mapping) and "bits" in own and not floats_only:
            key, values, method = "quantization", own, "MLX"  # MLX keeps the block of the model it came from
        elif not key or key.endswith("quantization"):  # transformers does not read the latter
            if floats_only:
                return None
            key, values, method = _side_file(checkpoint)
            if not key:
                return None
        block = QuantConfig(values, key, found)
        method = method if method == "MLX" else _method(block, method)
        if method == "fp8" and config.get("expert_dtype") == "fp4":
            block.values = {**block.values, "expert_dtype": "fp4"}
        if method == "MLX" and str(family := config.get("model_type")) not in mlx_layout.FAMILIES:
            block.cannot_decode(f"MLX's layout of {family}" if family else "MLX")
        scheme = _read(method, block)
    except (Unsupported, Invalid) as error:
        names = [*(block.undecodable if block else ()), *(error.args if isinstance(error, Unsupported) else ())]
        if names:
            return Scheme(names[0][:80], key, bits=_bits(values))
        where, reason = error.args
        findings.refuse(Program(f"{where} {reason}", code="quant.setting", key=where))
        return Scheme(INVALID, key, bits=_bits(values))
    if block.undecodable:  # one refusal by name says all, so what was found in the block is dropped
        sized = scheme.sized or scheme.layouts
        return scheme._replace(name=block.undecodable[0][:80], layouts=None, sized=sized, bits=_bits(values))
    findings.extend(found)
    if method == "modelopt":
        findings.note("quant.modelopt", "transformers does not read ModelOpt's scales; the engine applies them", key)
    elif method == "MLX":
        findings.note("quant.mlx", "transformers does not read MLX's weights; the engine reads them as MLX does", key)
    elif not key.endswith("quantization_config"):
        message = f"the quantisation is declared only in {key}, which transformers does not read"
        findings.warn("quant.unread-by-transformers", message, key)
    return scheme


def _read(method: str, block: QuantConfig) -> Scheme:
    if method in _METHODS:
        return _METHODS[method](block)
    from enginecheck.loader.formats.undecodable import METHODS

    if method not in METHODS:
        raise Unsupported(method)
    block.cannot_decode(method)
    return METHODS[method](block)


def _side_file(checkpoint: Checkpoint) -> tuple[str, object, str]:
    for name, method in _SIDE_FILES.items():
        if (data := checkpoint.folder.read(name)) is None:
            continue
        try:
            values = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise Invalid(name, f"is not valid JSON ({error})") from error
        if method == "modelopt" and isinstance(values, dict):
            values = values.get("quantization", values)
        return name, values, method
    return "", None, ""


def _method(block: QuantConfig, default: str) -> str:
    if block.get("load_in_4bit") or block.get("load_in_8bit"):
        return "bitsandbytes"
    # Taken as written: transformers skips "GPTQ" as an unknown method.
    method = block.typed("quant_method", default or ("modelopt" if "quant_algo" in block.values else ""))
    if method:
        return "NVFP4" if method == "nvfp4" else method
    if block.values.keys() >= {"bits", "group_size"} and not block.values.keys() & {"desc_act", "sym", "zero_point"}:
        return "MLX"
    raise Invalid(block.key, "has no quant_method")


def _bits(values: Any) -> int:
    if not isinstance(values, Mapping):
        return 4
    bits = 8 if values.get("load_in_8bit") else values.get("bits")
    return bits if isinstance(bits, int) and 1 <= bits <= 8 else 4
