"""The recorded conversions of fixtures/conversions, and the checkpoints that they were made from."""

import json
import re

import gguf
import numpy as np

import enginecheck
from tests import support
from tests.support import REMOVE

FOLDER = support.FIXTURES / "conversions"
TOKENS = 28
FAITHFUL = 1e-4  # the most error of a conversion that kept the model
FAITHFUL_GELU = 2e-3  # llama.cpp looks GELU up in a float16 table
_WITH_GELU = ("gemma", "gpt2", "starcoder2")

# Each converts and loads without an error, and is then another model: the fixture, and the edit of its config.
CASES = {
    "window": ("mistral", {"sliding_window": 7}),
    "scoring": ("deepseek_v3", {"scoring_func": REMOVE}),
    "normalising": ("qwen3_moe", {"norm_topk_prob": False}),
    "scalar": ("gemma2", {"query_pre_attn_scalar": 24}),
}


def names():
    """The fixtures that have a record."""
    return sorted(path.stem for path in FOLDER.glob("*.jsonl") if path.stem not in ("schemes", "loading"))


def lines(name):
    """One record, as fixtures/conversions/record.py describes it."""
    return [json.loads(line) for line in (FOLDER / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()]


def edit(line):
    """A line's edit of config.json."""
    return line.get("set", {}) | dict.fromkeys(line.get("remove", ()), REMOVE)


def checkpoint(name, line, folder):
    """Write the checkpoint of a line that was not rebuilt."""
    tensors = {line["buffer"]: np.ones(4, np.float32)} if "buffer" in line else None
    rename = (lambda key: re.sub(r"^(model|transformer|backbone)\.", "", key)) if "bare" in line else None
    return support.copy_safetensors(name, folder, config=edit(line), tensors=tensors, rename=rename)


def write_gguf(source, line, path):
    """Write the GGUF of a line of loading.jsonl, from its fixture's `support.GgufFile`."""

    def tensor(name, change):
        if not isinstance(change, str):
            return REMOVE if change is None else np.ones(change, np.float32)
        kind, shape = gguf.GGMLQuantizationType[change], source.tensors[name].shape
        return np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), kind

    tensors = {name: tensor(name, change) for name, change in line.get("tensors", {}).items()}
    return source.write(path, metadata=edit(line), tensors=tensors)


def verdict(name, line, folder, target="llama.cpp"):
    """The report on a line's checkpoint, for as many tokens as were measured. A rebuilt one has only a config."""
    if "bare" in line or "buffer" in line:
        return enginecheck.check(checkpoint(name, line, folder), target, TOKENS)
    config = support.edited(support.read_config(name), edit(line))
    return enginecheck.check(support.fixture(name), target, TOKENS, config, config_only="rebuilt" in line)


def is_faithful(name, line):
    """Whether it converted, loaded, and gave transformers' logits."""
    return line.get("error", 1) <= (FAITHFUL_GELU if name.startswith(_WITH_GELU) else FAITHFUL)
