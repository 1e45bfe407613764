"""The recorded vision-language fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from enginecheck.loader import open_checkpoint
from enginecheck.loader.weights import Weights
from fixtures.towers import cases
from tests.support import relative_error

TOWERS = Path(cases.__file__).parent
STRIDE = 11
RESULTS = ("logits", "decoded", "reply")


def recorded(name):
    """The processor's arrays, and transformers' results."""
    with np.load(TOWERS / name / "recorded.npz") as file:
        return {key: file[key] for key in file if key not in RESULTS}, {key: file[key] for key in RESULTS}


def copied(name, folder, **files):
    """A copy of a fixture. A keyword updates the JSON file of that name, with nested tables merged, or removes it."""
    copy = shutil.copytree(TOWERS / name, folder / name)
    for stem, changes in files.items():
        path = copy / f"{stem}.json"
        if changes is None:
            path.unlink()
            continue
        table = json.loads(path.read_text()) if path.exists() else {}
        nested = {key: table[key] | value for key, value in changes.items() if key.endswith("_config") and value}
        path.write_text(json.dumps(table | changes | nested))
    return copy


def assert_matches(engine, name):
    """One pass, and cached decoding after the pictures."""
    inputs, want = recorded(name)
    tolerance = 3e-4 if name == "qwen3_5" else 1e-4
    assert relative_error(engine.forward(**inputs)[0, ::STRIDE], want["logits"]) < tolerance
    session, ids = engine.session(), inputs.pop("input_ids")[0]
    steps = [session.feed(ids, **inputs), *(session.feed([token]) for token in want["reply"][:-1])]
    assert relative_error(np.array(steps), want["decoded"]) < tolerance


def with_tensors(folder, change):
    """Rewrite a copy's weights. `change` takes them as a dict of float32 arrays, and gives the new one."""
    weights = Weights(checkpoint := open_checkpoint(folder))
    tensors = change({name: weights.array(name) for name in checkpoint.tensors})
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors")
    return folder


def in_tower(name):
    return any(word in name for word in ("vis", "connector", "multi_modal"))
