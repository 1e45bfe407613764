"""The file from which an interrupted run resumes: plain arrays and JSON in a zip, and no pickle."""

import hashlib
import json
import os
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from enginecheck.repair.distill.calibration import Rounded
from enginecheck.repair.distill.grids import Grid
from enginecheck.repair.distill.models import Network, Score
from enginecheck.repair.distill.settings import DistillError, DistillSettings, Event
from enginecheck.repair.distill.training import Training

_FORMAT = "0.1.0"  # changes only when an older state can no longer be resumed
_SETTINGS = ("seed", "steps", "seconds", "length", "calibration", "held_out", "rate", "penalty")
_GRID = ("codes", "scales", "offsets")
_TRAINING = ("changes", "means", "squares", "best")


def fingerprint(
    models: Iterable[Network], arrays: Iterable[Any], formats: Mapping[str, str], settings: DistillSettings
) -> str:
    """A digest of everything that a run's result depends on."""
    values = {name: getattr(settings, name) for name in _SETTINGS} | {"seconds": 0}  # any time budget may resume
    spelled = ", ".join(f"{name}={value!r}" for name, value in values.items())
    digest = hashlib.sha256(f"({_FORMAT!r}, ({dict(formats)!r}, Settings({spelled})))".encode())
    for model in models:
        digest.update(str(model.graph).encode())
        for name in model.graph.weights:
            digest.update(np.ascontiguousarray(model.weights[name]).data)
    for array in arrays:
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.hexdigest()


def save(path: Path, run: str, rounded: Rounded, training: Training | None) -> None:
    """Replace the file in one step."""
    grids = rounded.grids
    groups = {part: {name: getattr(grid, part) for name, grid in grids.items()} for part in _GRID}
    groups["factors"] = rounded.factors
    facts: dict[str, Any] = {"run": run}
    if training:
        groups |= {part: getattr(training, part) for part in _TRAINING}
        curve = [astuple(event) for event in training.curve]
        facts["training"] = [training.before, training.after, training.best_step, training.step, training.unit, curve]
    # A tensor's name is the checkpoint's text, so it stays out of the zip's own names.
    facts["names"] = {part: list(group) for part, group in groups.items()}
    arrays = {f"{part}{at}": each for part, group in groups.items() for at, each in enumerate(group.values())}
    temporary = path.with_name(f".{path.name[:200]}.{run[:16]}.part")  # which only this run can have left
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "xb") as file:
            np.savez(file, enginecheck=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: Path, run: str, formats: Mapping[str, str]) -> tuple[Rounded, Training | None] | None:
    """What this run left, or None if there is no file or it is another run's. Any other file raises."""
    try:
        with open(path, "rb") as handle, np.lib.npyio.NpzFile(handle, allow_pickle=False) as file:
            facts = json.loads(file["enginecheck"].tobytes())
            if facts["run"] != run:
                return None
            names = facts["names"]
            groups = {part: {name: file[f"{part}{at}"] for at, name in enumerate(names[part])} for part in names}
        grids = {name: Grid(formats[name], *(groups[part][name] for part in _GRID)) for name in groups["codes"]}
        training = None
        if "training" in facts:
            before, after, best_step, step, unit, curve = facts["training"]
            changes, means, squares, best = (groups[part] for part in _TRAINING)
            scores, events = (Score(*before), Score(*after)), [Event(*each) for each in curve]
            training = Training(changes, means, squares, best, *scores, best_step, step, unit, events)
        return Rounded(grids, groups["factors"]), training
    except FileNotFoundError:
        return None
    except (OSError, EOFError, KeyError, TypeError, ValueError, NotImplementedError, zipfile.BadZipFile) as error:
        raise DistillError(
            f"{path} is no state of a distillation, or is damaged; move it away to start over"
        ) from error
