import json
import shutil

import numpy as np

from fixtures.encoder_decoders import samples
from tests.support import FIXTURES, TOLERANCE, relative_error

FOLDER = FIXTURES / "encoder_decoders"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))


def read(name, file="texts.json"):
    return json.loads((FOLDER / name / file).read_text())


def copied(name, tmp_path, **edits):
    """A fixture's copy. Each keyword names a JSON file, and has keys to set in it."""
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    for stem, keys in edits.items():
        (folder / f"{stem}.json").write_text(json.dumps(read(name, f"{stem}.json") | keys))
    return folder


def assert_matches(engine, name):
    """On a padded batch, whose longest rows pass 256 tokens."""
    got = engine.forward(**samples.batch(read(name, "config.json")["architectures"][0]))
    want = np.load(FOLDER / name / "outputs.npz")["output"]
    assert relative_error(got[:, samples.KEPT, :72] if got.ndim == 3 else got, want) < TOLERANCE
