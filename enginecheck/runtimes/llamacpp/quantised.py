"""Which quantised checkpoints the converter can turn back into floats."""

from collections.abc import Mapping
from typing import Any

from enginecheck.loader import Checkpoint
from enginecheck.loader.formats.layout import Parts
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible

_KEY = "quantization_config"
_FLOATS = "Convert the float model that this one was quantised from."
_METHODS = ("fp8", "gptq", "compressed-tensors", "modelopt")


def require_dequantisable(checkpoint: Checkpoint, architecture: str, merged: ConverterConfig) -> None:
    """Raises Unconvertible if it cannot. A scheme that enginecheck cannot decode has been refused already."""
    config = checkpoint.config or {}
    block = config.get(_KEY) or merged.get(_KEY) or {}
    if not isinstance(block, Mapping):
        return
    method = block.get("quant_method") or ("modelopt" if checkpoint.folder.exists("hf_quant_config.json") else None)
    stored = [info for info in checkpoint.tensors.values() if info.parts]
    if method is None and stored:
        why = f"it dequantises {stored[0].format} only where {_KEY} in config.json names the method"
        raise Unconvertible(_KEY, why, _FLOATS)
    if method is None or (method, architecture) == ("mxfp4", "gpt-oss"):
        return
    if method not in _METHODS:
        raise Unconvertible(f"{_KEY}.quant_method", f"it cannot dequantise {method!r:.60}", _FLOATS)
    fault = _in_compressed(block) if method == "compressed-tensors" else None
    if method == "gptq" and block.get("bits") == 3:
        fault = "bits", "GPTQ of 3 bits"
    for info in stored:
        if isinstance(info.parts, Parts):
            fault = fault or _in_parts(info.parts, method, block)
    if fault:
        raise Unconvertible(f"{_KEY}.{fault[0]}", f"it cannot dequantise {fault[1]}", _FLOATS)


def _in_compressed(block: Mapping[str, Any]) -> tuple[str, str] | None:
    groups, storage = block.get("config_groups"), block.get("format")
    if not isinstance(groups, Mapping) or len(groups) != 1:
        return "config_groups", "a config without exactly one group in config_groups"
    (group,) = groups.values()
    weights = group.get("weights") if isinstance(group, Mapping) else None
    if not isinstance(weights, Mapping):
        return "config_groups", "a group without settings for its weights"
    strategy, bits = weights.get("strategy"), weights.get("num_bits")
    if storage == "pack-quantized":
        readable = strategy == "group" and bits in (1, 2, 4, 8)
    elif storage in ("float-quantized", "int-quantized", "naive-quantized"):
        fp8 = (storage, weights.get("type"), bits) == ("float-quantized", "float", 8)
        readable = (strategy in ("channel", "block") or (fp8 and strategy == "tensor")) and not weights.get(
            "group_size"
        )
    else:
        return "format", f"the format {storage!r:.60}"
    return None if readable else ("config_groups", f"{storage} with the strategy {strategy!r:.40} and {bits!r:.9} bits")


def _in_parts(parts: Parts, method: str, block: Mapping[str, Any]) -> tuple[str, str] | None:
    layout = parts.layout
    if method == "gptq" and "order" not in parts:
        return "desc_act", "GPTQ without a g_idx tensor"
    if method == "gptq" and layout.zeros_less_one != (block.get("checkpoint_format", "gptq") == "gptq"):
        return "checkpoint_format", "GPTQ whose version is not under checkpoint_format: its zeros would be off by one"
    if method == "compressed-tensors" and ("order" in parts or ("zeros" in parts and not layout.packed)):
        return "config_groups", "reordered columns, or zero points beside values that are not packed"
    if method == "fp8" and not parts["scales"].name.endswith("_scale_inv"):
        return "quant_method", "FP8 whose scales are not named weight_scale_inv"
    return None
