"""What the tests of `fix` share."""

import json
import re
from dataclasses import replace

import numpy as np
from safetensors.numpy import save_file

import enginecheck
from tests.support import copy_safetensors, load_for, read_tensors

THRICE = "model.language_model.language_model.language_model."
MISNAMED = [
    *((name, r"^model\.(language_model\.|(?=visual))", None) for name in ("qwen3_5", "qwen3_5_moe")),
    ("qwen3_5", r"^model\.language_model\.", THRICE),
    ("qwen3_5", r"^model\.language_model\.", "model."),
    ("llama4", r"^language_model\.", ""),
    ("gemma3", "^", "module."),
    ("qwen3_vl", "^", "_orig_mod."),
    ("gpt_neox", "^", "base_model.model."),
]
"""Fixtures, a pattern in their names, and what takes its place. None also moves the tower into the language model."""


def misnamed(name, old, new, folder):
    def renamed(found):
        return new if new is not None else THRICE if found[1] else "model.language_model."

    return copy_safetensors(name, folder, rename=lambda each: re.sub(old, renamed, each))


def without(*features, formats=None):
    """The builtin target, less some features."""
    builtin = enginecheck.load_target("builtin")
    allowed = dict.fromkeys(builtin.formats, frozenset(formats)) if formats else builtin.formats
    return replace(builtin, name="narrow", features=builtin.features - set(features), formats=allowed)


def logits(source, ids):
    with load_for(source, len(ids), backend="numpy") as engine:
        return engine.logits(ids)


def codes(result):
    return {rewrite.code for rewrite in result.rewrites}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def lora(folder, base="llama", modules=("q_proj", "down_proj"), config=None, tensors=None, rank=2):
    """Write an adapter as peft does, and return its tensors by the base's module names."""
    random, found = np.random.default_rng(0), {}
    for name, weight in read_tensors(base).items():
        if (module := name.removesuffix(".weight")).endswith(modules):
            found[f"{module}.lora_A.weight"] = random.normal(0, 0.2, (rank, weight.shape[1])).astype(np.float32)
            found[f"{module}.lora_B.weight"] = random.normal(0, 0.2, (weight.shape[0], rank)).astype(np.float32)
    found = {name: each for name, each in (found | (tensors or {})).items() if each is not None}
    folder.mkdir()
    save_file({f"base_model.model.{name}": each for name, each in found.items()}, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 6, "target_modules": list(modules), **(config or {})}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return found
