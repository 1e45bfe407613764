"""Logits from mlx-lm. It runs in the engine's Python, under probing/worker.py."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any


def start(options: dict[str, Any]) -> dict[str, str]:
    version, mx = import_module("mlx_lm").__version__, import_module("mlx.core")
    read = mx.load

    def widened(*arguments: Any, **options: Any) -> dict[str, Any]:
        tensors = read(*arguments, **options).items()
        return {
            name: each.astype(mx.float32) if each.dtype in (mx.bfloat16, mx.float16) else each for name, each in tensors
        }

    vars(mx)["load"] = widened  # some families add 1 to a norm's gains as they load, which 16 bits would round
    return {"version": version, "device": mx.default_device().type.name, "precision": "float32"}


def load(checkpoint: str, length: int) -> Any:
    model, config = import_module("mlx_lm.utils").load_model(Path(checkpoint))
    model.set_dtype(import_module("mlx.core").float32)
    # Some schemes are decoded into 16 bits.
    return model, "quantised" if config.get("quantization_config") or config.get("quantization") else "float32"


def run(loaded: Any, ids: list[int], prefix: int) -> dict[str, Any]:
    model, precision = loaded
    mx, np = import_module("mlx.core"), import_module("numpy")
    new_cache = import_module("mlx_lm.models.cache").make_prompt_cache

    def feed(tokens: list[int], cache: Any) -> Any:
        return np.array(model(mx.array([tokens]), cache=cache)[0].astype(mx.float32))

    logits, cache = feed(ids, new_cache(model)), new_cache(model)
    feed(ids[:prefix], cache)
    return {"logits": logits, "decoded": [feed([token], cache)[0] for token in ids[prefix:]], "precision": precision}
