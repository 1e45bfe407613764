"""The encoders' fixtures, what was recorded for them, and edited copies."""

import json
import shutil

import numpy as np

from fixtures.encoders.samples import KEPT
from tests.support import FIXTURES, TOLERANCE, edited, relative_error

ENCODERS = FIXTURES / "encoders"
NAMES = sorted(path.parent.name for path in ENCODERS.glob("*/outputs.npz"))


def recorded(name):
    with np.load(ENCODERS / name / "outputs.npz") as file:
        return dict(file)


def having(key):
    """The fixtures for which that was recorded."""
    return [name for name in NAMES if key in recorded(name)]


def inputs(name):
    """The padded batch."""
    return {key: value for key, value in recorded(name).items() if key.endswith(("_ids", "_mask"))}


def matches_transformers(engine, name):
    want, got = recorded(name)["output"], engine.forward(**inputs(name))
    return relative_error(got if got.shape == want.shape else got[:, KEPT], want) <= TOLERANCE


def copy(name, folder, edits=None):
    """A copy. `edits` maps a file to changes as for `edited`, to a function of its JSON, or to None."""
    folder = shutil.copytree(ENCODERS / name, folder / name, ignore=shutil.ignore_patterns("*.gguf"))
    for file, change in (edits or {}).items():
        if change is None:
            (folder / file).unlink()
        else:
            old = json.loads((folder / file).read_text())
            (folder / file).write_text(json.dumps(change(old) if callable(change) else edited(old, change)))
    return folder
