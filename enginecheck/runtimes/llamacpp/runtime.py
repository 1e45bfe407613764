"""The runtime `llama.cpp`."""

from dataclasses import replace

from enginecheck.examine.examined import Examined
from enginecheck.lowering import Target, load_target
from enginecheck.runtimes.runtime import Runtime


def create(examined: Examined, target: Target) -> Runtime:
    """A GGUF is judged as llama.cpp loads it, and anything else as the converter would write it."""
    # A user's target can lower llama.cpp's limits, and cannot raise them.
    own = load_target("llama.cpp").limits
    lowest = {name: min(limit, target.limits.get(name, limit)) for name, limit in own.items()}
    target = replace(target, limits={**target.limits, **lowest})
    if examined.checkpoint.stored:
        from enginecheck.runtimes.llamacpp.ollama_file import OllamaFileRuntime

        return OllamaFileRuntime(examined, target)
    if examined.checkpoint.container == "gguf":
        from enginecheck.runtimes.llamacpp.gguf_file import GgufRuntime

        return GgufRuntime(examined, target)
    from enginecheck.runtimes.llamacpp.conversion import ConversionRuntime

    return ConversionRuntime(examined, target)
