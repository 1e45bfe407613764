"""How an engine's folder declares its runner: `RUNNER` in its `probe.py`, and a script for the engine's own Python.

The script imports no enginecheck. worker.py calls its functions, and says what they must do.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

_FOLDERS = {
    "transformers": "transformers",
    "mlx": "mlx",
    "vllm": "vllm",
    "llama.cpp": "llamacpp",
    "ollama": "ollama",
}
ENGINES = tuple(_FOLDERS)

TOLERANCES = {"float32": 2e-4, "float16": 2e-2, "bfloat16": 5e-2, "quantised": 5e-2}
"""The error that rounding explains, as a share of the spread of the logits, by the precision that a runner reports."""


@dataclass(frozen=True, kw_only=True)
class Runner:
    """One engine. Containers are named "safetensors" and "gguf"."""

    name: str  # as messages show it, before the version
    script: Path
    install: str  # a sentence, for when the engine is absent or broken
    containers: tuple[str, ...] = ("safetensors",)  # that it takes
    tokenizer: tuple[str, ...] = ()  # the containers whose twin needs a tokenizer
    converts: tuple[str, ...] = ()  # the containers for which it needs `converter`
    environment: Mapping[str, str] = field(default_factory=dict)  # set over the user's own
    tolerances: Mapping[str, float] = field(default_factory=dict)  # set over TOLERANCES
    tasks: tuple[str, ...] = ()  # those of text encoders that its script can `encode` for
    top_k: bool = False  # it gives only the best logprobs, and NaN for the other tokens
    unchecked: tuple[str, ...] = ()  # what a probe of this engine cannot see, in words

    def tolerance(self, precision: str) -> float:
        """Raises KeyError for a precision that is not known."""
        return {**TOLERANCES, **self.tolerances}[precision]


def runner_for(engine: str) -> Runner:
    """The runner of one of ENGINES. Raises ValueError for another name."""
    if engine not in _FOLDERS:
        raise ValueError(f"there is no engine {engine!r}: choose from {', '.join(ENGINES)}, or give a runner command")
    runner: Runner = import_module(f"enginecheck.runtimes.{_FOLDERS[engine]}.probe").RUNNER
    return runner
