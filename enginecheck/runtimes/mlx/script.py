"""Logits from mlx-lm. It runs in the engine's Python, under probing/worker.py."""

from __future__ import annotations

import re
from importlib import import_module
from pathlib import Path
from typing import Any


def start(options: dict[str, Any]) -> dict[str, str]:
    version, mx = import_module("mlx_lm").__version__, import_module("mlx.core")
    read = mx.load

    def widened(*arguments: Any, **options: Any) -> dict[str, Any]:
        tensors, narrow = read(*arguments, **options), (mx.bfloat16, mx.float16)
        return {name: each.astype(mx.float32) if each.dtype in narrow else each for name, each in tensors.items()}

    vars(mx)["load"] = widened  # some families add 1 to a norm's gains as they load, which 16 bits would round
    return {"version": version, "device": mx.default_device().type.name, "precision": "float32"}


def load(checkpoint: str, length: int) -> tuple[Any, dict[str, Any]]:
    mx = import_module("mlx.core")
    model, config = import_module("mlx_lm.utils").load_model(Path(checkpoint))
    model.set_dtype(mx.float32)
    # The BLAS in Linux's wheel is twice as fast on matrices that are stored by column.
    if mx.default_device().type.name == "cpu":
        model.apply(lambda each: mx.contiguous(each.T).T if each.ndim == 2 and each.dtype == mx.float32 else each)
    return model, config


def encode(checkpoint: str, task: str, ids: list[int], second: int) -> dict[str, Any]:
    """Loading shows whether it has the family. One that it has stays unknown."""
    load(checkpoint, len(ids))
    raise NotImplementedError("mlx-lm has no call for an encoder's output")


def run(loaded: tuple[Any, dict[str, Any]], ids: list[int], prefix: int) -> dict[str, Any]:
    model, config = loaded
    mx, np, caches = map(import_module, ("mlx.core", "numpy", "mlx_lm.models.cache"))

    def feed(tokens: list[int], cache: Any) -> Any:
        return np.array(model(mx.array([tokens]), cache=cache)[0].astype(mx.float32))

    cache = caches.make_prompt_cache(model)
    logits = feed(ids, cache)
    # Trimming saves a second prefill. It would keep the wrong keys where rope depends on the length.
    if all(type(each) is caches.KVCache for each in cache) and not re.search("dynamic|long_factor", str(config)):
        caches.trim_prompt_cache(cache, len(ids) - prefix)
    else:
        cache = caches.make_prompt_cache(model)
        feed(ids[:prefix], cache)
    decoded = [feed([token], cache)[0] for token in ids[prefix:]]
    quantised = config.get("quantization_config") or config.get("quantization")  # some are decoded into 16 bits
    return {"logits": logits, "decoded": decoded, "precision": "quantised" if quantised else "float32"}
