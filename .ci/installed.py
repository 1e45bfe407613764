"""Fails unless the installed enginecheck gives the fixtures' recorded logits on its native backend.

A wheel whose C library did not compile would otherwise pass, since the build goes on without it.
"""

import sys
from pathlib import Path

import numpy as np

import enginecheck

ROOT = Path(__file__).resolve().parent.parent
CASES = (  # a fixture, its file, the reference, and the error allowed
    ("llama", "", "logits", 1e-4),
    ("gpt_oss", "", "logits", 1e-4),
    ("qwen3_next", "", "logits", 3e-4),
    ("llama-q8_0", "model.gguf", "llama_cpp", 0),
    ("llama-q4_0", "model.gguf", "llama_cpp", 0),
)


def error(got: np.ndarray, want: np.ndarray) -> float:
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


if Path(enginecheck.__file__).resolve().parent == ROOT / "enginecheck":
    sys.exit("this is the checkout, not an installed wheel")
for name, file, reference, allowed in CASES:
    folder = ROOT / "fixtures/models" / name
    with np.load(folder / "logits.npz") as want, enginecheck.load(folder / file, "native", threads=2) as engine:
        allowed = allowed or max(1e-2, 1.5 * error(want["llama_cpp_rounded"], want[reference]))
        found = error(engine.logits(want["ids"]), want[reference])
        print(f"{name} on {engine.detail}: off by {found:.1e}, of {allowed:.1e} allowed")
        if engine.fallbacks or not found <= allowed:
            sys.exit(f"the native backend does not compute {name}")
