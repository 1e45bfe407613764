"""What vLLM needs of a quantised checkpoint's tensors, beyond what the loader has accounted for."""

from collections.abc import Mapping

from enginecheck.loader.formats.refused import with_others
from enginecheck.loader.formats.types import FLOATS, SPECIALISED
from enginecheck.refusals import MissingTensor, Program, Refusal
from enginecheck.runtimes.vllm.model import VllmModel


def packed_refusals(model: VllmModel) -> list[Refusal]:
    """vLLM makes a module's parameters from the config, so it cannot load floats where that declares a scheme."""
    key, tensors, declared = model.block[0], model.examined.traced.tensors, model.declared or {}
    if any((each.code, each.key) == ("quant.scheme", key) for each in model.examined.findings.refusals):
        return [Program(f"enginecheck cannot account for this form of {model.method}", code="vllm.unverified", key=key)]
    if model.method != "modelopt" or not any(layout.name in SPECIALISED for layout in declared.values()):
        return []
    floats = [name for name in declared if name in tensors and tensors[name].format in FLOATS]
    if not floats:
        return []
    why = f"{floats[0]} is stored as floats, but {key} says {declared[floats[0]].name}"
    return [Program(why, code="quant.contradiction", key=floats[0], detail=with_others("", len(floats)))]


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
