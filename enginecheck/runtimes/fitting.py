"""Whether a model fits, by the rules of the target's engine."""

from importlib import import_module

from enginecheck.examine.examined import Examined
from enginecheck.examine.fit import fit
from enginecheck.examine.sizing import Sizing
from enginecheck.lowering import Target
from enginecheck.refusals import Findings, Memory

# By the start of a target's `runtime`: the folder whose memory.py has the class, and the class.
_SIZINGS = {
    "llama.cpp": ("llamacpp", "LlamaCppSizing"),
    "mlx": ("mlx", "MlxSizing"),
    "ollama": ("ollama", "OllamaSizing"),
    "transformers": ("transformers", "TransformersSizing"),
    "vllm": ("vllm", "VllmSizing"),
}


def fit_on(examined: Examined, target: Target) -> tuple[Memory | None, Findings]:
    """The memory, if it is known, and the findings. A target without a runtime has the builtin engine's estimate."""
    if not (examined.plan and examined.traced.task):
        return None, Findings()
    options, sizing = examined.options, Sizing
    for start, (folder, name) in _SIZINGS.items():
        if target.runtime.startswith(start):
            sizing = getattr(import_module(f"{__package__}.{folder}.memory"), name)
    memory, refusals = fit(sizing(examined, examined.plan, target))
    found = Findings(refusals)
    if options.gpu is not None and target.runtime != "vllm":
        why = f"target {target.name} has no rules for GPUs, so nothing was held to {options.gpu}"
        found.warn("limit.gpu-unchecked", why, "--gpu")
    return memory, found
