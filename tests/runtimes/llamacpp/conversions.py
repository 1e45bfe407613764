"""The recorded conversions of fixtures/conversions, and the checkpoints that they were made from."""

import json
import re
from functools import cache

import gguf
import numpy as np

import enginecheck
from enginecheck.examine.headers import examine
from fixtures.recipe import read_recipe
from tests import support
from tests.support import REMOVE

FOLDER = support.FIXTURES / "conversions"
TOKENS = 28
FAITHFUL = 1e-4  # the most error of a conversion that kept the model
FAITHFUL_GELU = 2e-3  # llama.cpp looks GELU up in a float16 table
EXACT = 1e-3  # the most error of `builtin` against llama.cpp, without that table
SKETCH = 6

# Each converts and loads without an error, and is then another model: the fixture, and the edit of its config.
CASES = {
    "window": ("mistral", {"sliding_window": 7}),
    "scoring": ("deepseek_v3", {"scoring_func": REMOVE}),
    "normalising": ("qwen3_moe", {"norm_topk_prob": False}),
    "scalar": ("gemma2", {"query_pre_attn_scalar": 24}),
}


def names():
    """The fixtures that have a record."""
    others = ("schemes", "loading", "sources", "sweep", "encoders")
    return sorted(path.stem for path in FOLDER.glob("*.jsonl") if path.stem not in others)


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
    rename = read_recipe(name).renamed if "renamed" in line else rename
    return support.copy_safetensors(name, folder, config=edit(line), tensors=tensors, rename=rename)


def write_gguf(source, line, path):
    """Write the GGUF of a line of loading.jsonl, from its fixture's `support.GgufFile`."""

    def tensor(name, change):
        if not isinstance(change, str):
            return REMOVE if change is None else np.resize(source.tensors.get(name, np.float32(1)), change)
        kind, shape = gguf.GGMLQuantizationType[change], source.tensors[name].shape
        return np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), np.uint8), kind

    tensors = {name: tensor(name, change) for name, change in line.get("tensors", {}).items()}
    return source.write(path, metadata=edit(line), tensors=tensors)


def widened(name, path):
    """A fixture's GGUF in F32, on which llama.cpp does not round."""
    stored = support.GgufFile(support.fixture(name, "gguf"))
    return support.GgufFile(stored.write(path, tensors=stored.tensors))


def label(line):
    """The fixture and the edit of a GGUF's line, in a few words."""
    tensors = [f"{name}:{json.dumps(change)}" for name, change in line.get("tensors", {}).items()]
    words = [f"{key}={json.dumps(value)[:40]}" for key, value in line.get("set", {}).items()]
    words += [
        *(f"-{key}" for key in line.get("remove", ())),
        *tensors[:3],
        *[f"+{len(tensors) - 3}"] * bool(tensors[3:]),
    ]
    return " ".join((line["fixture"], *(word.replace(" ", "") for word in words)))


def refused_though_loading():
    """The labels of the files that llama.cpp loads and the target is known to refuse."""
    listed = (FOLDER / "refused.txt").read_text(encoding="utf-8").splitlines()
    return {each for each in listed if each and not each.startswith("#")}


def sketch(logits):
    """A few seeded random projections, which keep the relative error between two sets of logits."""
    directions = np.random.RandomState(0).standard_normal((SKETCH, logits.size))
    return [float(f"{each:.5g}") for each in directions @ logits.ravel()]


def false_admit(line, path, builtin=None):
    """What a target got wrong about the GGUF of a line of sweep.jsonl, if it admitted too much.

    `builtin` is that target's report, if the caller has it.
    """
    if not line["loads"]:
        return "llama.cpp does not run it" if enginecheck.check(path, "llama.cpp", ignore=["*"]).admitted else None
    builtin = builtin or enginecheck.check(path)
    if not builtin.admitted:
        return None
    if "logits" not in line:
        return "builtin admits it, and no finite logits of llama.cpp are recorded"
    ids = support.recorded(line["fixture"]).ids
    context = len(ids) if builtin.model.context < len(ids) else None
    with enginecheck.load(path, "numpy", context=context) as engine:
        error = support.relative_error(sketch(engine.logits(ids)), line["logits"])
    allowed = support.LLAMA_CPP_TOLERANCE if has_gelu(line["fixture"]) else EXACT
    return f"builtin is {error:.0e} from llama.cpp" if error > allowed else None


def verdict(name, line, folder, target="llama.cpp"):
    """The report on a line's checkpoint, for as many tokens as were measured. A rebuilt one has only a config."""
    if "bare" in line or "buffer" in line or "renamed" in line:
        return enginecheck.check(checkpoint(name, line, folder), target, TOKENS)
    config = support.edited(support.read_config(name), edit(line))
    return enginecheck.check(support.fixture(name), target, TOKENS, config, config_only="rebuilt" in line)


@cache
def has_gelu(name):
    """Whether a fixture's FFN has a GELU."""
    return any("gelu" in node.op for node in examine(support.fixture(name)).traced.graph)


def is_faithful(name, line):
    """Whether it converted, loaded, and gave transformers' logits."""
    return line.get("error", 1) <= (FAITHFUL_GELU if has_gelu(name) else FAITHFUL)
