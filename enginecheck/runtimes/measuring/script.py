"""An engine's own script, and a record of the config keys that the engine looks up. It runs under probing/worker.py.

A key that transformers does not read is harmless only if the engine never asks for it, and logits cannot show that.
"""

from __future__ import annotations

import inspect
import json
import os
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

_state: dict[str, Any] = {}
_written: set[str] = set()


def start(options: dict[str, Any]) -> Any:
    _state.update(runpy.run_path(options["script"]), record=Path(options["scratch"], "asked.txt"))
    _state["record"].touch()
    facts = _state["start"](options)
    if "mlx_lm" in sys.modules:
        _watch_dataclasses()
    elif "transformers" in sys.modules:
        _watch_attributes()
    return facts


def load(checkpoint: str, length: int) -> Any:
    if os.path.isdir(checkpoint):
        _state["kind"] = json.loads(Path(checkpoint, "config.json").read_bytes())["model_type"]
    try:
        return _state["load"](checkpoint, length)
    except ChildProcessError as error:
        if not str(error).startswith("ModuleNotFoundError"):
            raise
        raise RuntimeError(str(error)) from None  # a package that one family needs; the others can be measured


def run(model: Any, ids: list[int], prefix: int) -> Any:
    return _state["run"](model, ids, prefix)


def encode(checkpoint: str, task: str, ids: list[int], second: int) -> Any:
    _state["kind"] = json.loads(Path(checkpoint, "config.json").read_bytes())["model_type"]
    return _state["encode"](checkpoint, task, ids, second)


def unload(model: Any) -> None:
    _state.get("unload", id)(model)


def asked(kinds: list[str]) -> dict[str, list[str]]:
    """The keys that were looked up so far in configs of these model types."""
    lines = (line.partition(" ") for line in _state["record"].read_text().splitlines())
    return {"keys": sorted({key for kind, _, key in lines if kind in kinds})}


def _record(kind: str, key: str) -> None:
    """In a file, since the model may be in a forked child."""
    if (line := f"{kind} {key}\n") not in _written:
        _written.add(line)
        with open(_state["record"], "a") as file:
            file.write(line)


def _watch_attributes() -> None:
    base = import_module("transformers").PretrainedConfig
    plain, own = base.__getattribute__, {name for name in dir(base) if callable(getattr(base, name, None))}

    def watched(config: Any, name: str) -> Any:
        if name[0] != "_" and name not in own:
            _record(type(config).model_type, name)
        return plain(config, name)

    base.__getattribute__ = watched


def _watch_dataclasses() -> None:
    """mlx-lm keeps of a config the fields of the family's dataclass."""
    base = import_module("mlx_lm.models.base").BaseModelArgs
    plain = base.from_dict.__func__

    def watched(arguments: Any, config: dict[str, Any]) -> Any:
        for key in inspect.signature(arguments).parameters:
            _record(_state["kind"], key)
        return plain(arguments, config)

    base.from_dict = classmethod(watched)
