"""The command line's defaults: `[tool.enginecheck]` in the nearest pyproject.toml. The library reads none."""

import os
import tomllib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from enginecheck.families.config import MOST
from enginecheck.lowering.target import shipped
from enginecheck.refusals.formats import FORMATS
from enginecheck.refusals.sizes import parse_size

_MOST_BYTES = 1 << 20


class SettingsError(ValueError):
    """The table is not valid. The message names the file and the key."""


class Settings(NamedTuple):
    """A field for each flag that the table may set."""

    target: Sequence[str] = ("builtin",)
    format: str = "text"
    context: int | None = None
    config: str | None = None
    config_only: bool = False
    deep: bool = False
    memory: int | str | None = None
    strict: bool = False
    ignore: Sequence[str] = ()
    jobs: int = 1


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= MOST


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) and each for each in value)


_SWITCH = (lambda value: isinstance(value, bool), "true or false")
_COUNT = (_is_count, "a whole number above 0")
_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "target": (lambda value: value and (_is_names(value) or _is_names([value])), "a target or a list of them"),
    "format": (lambda value: value in FORMATS, f"one of {', '.join(FORMATS)}"),
    "context": _COUNT,
    "config": (lambda value: _is_names([value]), "a path"),
    "config-only": _SWITCH,
    "deep": _SWITCH,
    "memory": (lambda value: type(value) in (int, str), 'a size such as "24GiB"'),
    "strict": _SWITCH,
    "ignore": (_is_names, "a list of strings"),
    "jobs": _COUNT,
}


def settings(isolated: bool = False, **flags: Any) -> Settings:
    """The flags that were given, over the table's values unless `isolated`, over the defaults."""
    path = None if isolated else _nearest(os.getcwd())
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    return Settings(**(_read(path) if path else {}) | given)


def _nearest(folder: str) -> str | None:
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return path


def _read(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES} bytes")
        # A file that never names this tool is none of its business, however broken it is.
        if b"enginecheck" not in data.replace(b"\0", b""):
            return {}
        document = tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
        tools = document.get("tool")
        return _values(tools.get("enginecheck", {}) if isinstance(tools, dict) else {}, os.path.dirname(path))
    except (OSError, ValueError, RecursionError) as error:
        raise SettingsError(f"{path}: {error}") from None


def _values(table: object, folder: str) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError("tool.enginecheck must be a table")
    for key, value in table.items():
        if key not in _RULES:
            from difflib import get_close_matches

            near = get_close_matches(key[:100].lower(), _RULES, 1)
            hint = f"did you mean {near[0]!r}?" if near else f"there are {', '.join(_RULES)}"
            raise ValueError(f"unknown key {key[:100]!r} in [tool.enginecheck]; {hint}")
        valid, wanted = _RULES[key]
        if not valid(value):
            raise ValueError(f"{key} in [tool.enginecheck] must be {wanted}, not {repr(value)[:100]}")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if targets := values.get("target"):
        targets = [targets] if isinstance(targets, str) else targets
        values["target"] = [name if name in shipped() else os.path.join(folder, name) for name in targets]
    if "config" in values and "://" not in values["config"]:
        values["config"] = os.path.join(folder, values["config"])
    if "memory" in values:
        values["memory"] = parse_size(values["memory"])
    return values
