"""Logits from the user's runner command, called once for each checkpoint. It runs under probing/worker.py."""

import json
import subprocess
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

WILL_NOT_LOAD = 3  # the command's exit status, with the engine's error as its last line

_options: dict[str, Any] = {}


def start(options: dict[str, Any]) -> dict[str, str]:
    _options.update(options)
    return {"version": "", "device": "an unstated device", "precision": "float32"}


def load(checkpoint: str, length: int) -> str:
    return checkpoint


def run(checkpoint: str, ids: list[int], prefix: int) -> dict[str, Any]:
    given, output, log = (Path(_options["scratch"], name) for name in ("input.json", "output.npz", "output.txt"))
    given.write_text(json.dumps({"ids": ids, "prefix": prefix}))
    output.unlink(missing_ok=True)
    before = log.stat().st_size
    try:
        status = subprocess.call([*_options["command"], checkpoint, given, output])
    except OSError as error:
        raise ChildProcessError(f"{_options['command'][0]} cannot be started: {error.strerror}") from None
    if status == WILL_NOT_LOAD:
        raise SystemExit(log.read_bytes()[before:].decode(errors="replace").strip().rpartition("\n")[2])
    if status:
        raise ChildProcessError(f"the command ended with status {status}")
    try:
        return _read(output, ids)
    except Exception as error:  # whatever is wrong with the file, it is no verdict on the checkpoint
        raise ChildProcessError(f"the command wrote no .npz or JSON file with `ids` and `logits`: {error!r}") from None


def _read(path: Path, ids: list[int]) -> dict[str, Any]:
    table = np.load(path, allow_pickle=False) if zipfile.is_zipfile(path) else json.loads(path.read_bytes())
    name = next((each for each in ("input_ids", "token_ids", "tokens") if each in table), "ids")
    if np.ravel(table[name]).tolist() != ids:
        raise ValueError("its ids are not those of the input")
    found: dict[str, Any] = {key: str(table[key]) for key in ("version", "device", "precision") if key in table}
    for key in ("logits", *(["decoded"] if "decoded" in table else [])):
        rows = np.atleast_2d(np.asarray(table[key], np.float32))
        found[key] = rows[0] if rows.shape[:-2] == (1,) else rows
    return found
