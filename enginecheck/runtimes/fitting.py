"""Whether a model fits, by the rules of the target's engine."""

from importlib import import_module

from enginecheck.examine.examined import Examined
from enginecheck.examine.fit import fit
from enginecheck.examine.sizing import Sizing
from enginecheck.lowering import Target
from enginecheck.refusals import Findings, Memory, Program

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
    if examined.traced.encodes and not examined.parts:
        if target.runtime:  # the other engines' figures were measured on models that generate
            why = f"its memory on {target.runtime} is not known, so it cannot be held to a limit"
            limited = options.memory_limit or "memory" in target.limits or options.tensor_parallel > 1
            return None, Findings([Program(why, code="limit.memory-unknown")] if limited else [])
        from enginecheck.examine.encoder_sizing import EncoderSizing

        sizing = EncoderSizing
    memory, refusals = fit(sizing(examined, examined.plan, target))
    found = Findings(refusals)
    if options.gpu is not None and target.runtime != "vllm":
        why = f"target {target.name} has no rules for GPUs, so nothing was held to {options.gpu}"
        found.warn("limit.gpu-unchecked", why, "--gpu")
    return memory, found
