"""A checkpoint as it would be with some keys of its config.json changed."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from enginecheck.examine.examined import Examined, examine_checkpoint

_TEXT = "text_config"


def prefix(examined: Examined) -> str:
    """What the paths of the language model's keys start with."""
    return f"{_TEXT}." if isinstance((examined.checkpoint.config or {}).get(_TEXT), Mapping) else ""


def settings(examined: Examined) -> Mapping[str, Any]:
    """The language model's keys."""
    config = examined.checkpoint.config or {}
    return config[_TEXT] if prefix(examined) else config


def place(examined: Examined, path: str) -> tuple[Mapping[str, Any], str]:
    """The table that holds a key, and its name there."""
    if (start := prefix(examined)) and path.startswith(start):
        return settings(examined), path.removeprefix(start)
    return examined.checkpoint.config or {}, path


def edited(examined: Examined, changes: Mapping[str, Any], removed: Collection[str] = ()) -> Examined:
    """Keys are named by their paths, which reach into `text_config` and no further."""
    config = dict(examined.checkpoint.config or {})
    if start := prefix(examined):
        config[_TEXT] = dict(config[_TEXT])
    for path in (*changes, *removed):
        table = config[_TEXT] if start and path.startswith(start) else config
        if path in changes:
            table[path.removeprefix(start)] = changes[path]
        else:
            table.pop(path.removeprefix(start), None)
    return examine_checkpoint(replace(examined.checkpoint, config=config), examined.options, examined.source)
