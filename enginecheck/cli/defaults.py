"""The command line's defaults: `[tool.enginecheck]` in the nearest pyproject.toml. The library reads none."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from enginecheck.examine.devices import parse_gpu, parse_kv_dtype
from enginecheck.families.config import MOST
from enginecheck.lowering.strict_toml import checked_table, read_toml
from enginecheck.lowering.target import ALL, shipped
from enginecheck.refusals.formats import FORMATS
from enginecheck.refusals.sizes import parse_size


class DefaultsError(ValueError):
    """The table is not valid. The message names the file and the key."""


class Defaults(NamedTuple):
    """A field for each flag that the table may set."""

    target: Sequence[str] = ("builtin",)
    format: str = "text"
    context: int | None = None
    config: str | None = None
    config_only: bool = False
    deep: bool = False
    memory: int | str | None = None
    sessions: int = 1
    tensor_parallel: int = 1
    kv_dtype: str | None = None
    gpu: str | float | None = None
    strict: bool = False
    ignore: Sequence[str] = ()
    jobs: int = 1


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= MOST


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) and each for each in value)


_BOOLEAN = (lambda value: isinstance(value, bool), "true or false")
_COUNT = (_is_count, "a whole number above 0")
_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "target": (lambda value: value and (_is_names(value) or _is_names([value])), "a target or a list of them"),
    "format": (lambda value: value in FORMATS, f"one of {', '.join(FORMATS)}"),
    "context": _COUNT,
    "config": (lambda value: _is_names([value]), "a path"),
    "config-only": _BOOLEAN,
    "deep": _BOOLEAN,
    "memory": (lambda value: type(value) in (int, str), 'a size such as "24GiB"'),
    "sessions": _COUNT,
    "tensor-parallel": _COUNT,
    "kv-dtype": (parse_kv_dtype, 'a type such as "fp8"'),
    "gpu": (parse_gpu, 'a name such as "H100", or a capability such as 9.0'),
    "strict": _BOOLEAN,
    "ignore": (_is_names, "a list of strings"),
    "jobs": _COUNT,
}


def with_defaults(isolated: bool = False, **flags: Any) -> Defaults:
    """The flags that were given, over the table's values unless `isolated`, over the defaults."""
    path = None if isolated else _nearest_pyproject(os.getcwd())
    given = {name: value for name, value in flags.items() if value is not None and value != ()}
    return Defaults(**(_read(path) if path else {}) | given)


def _nearest_pyproject(folder: str) -> str | None:
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return path


def _read(path: str) -> dict[str, Any]:
    try:
        document = read_toml(path, only_if_it_names="enginecheck")  # another tool's broken file must not stop a check
        return _values(checked_table(document, "tool.enginecheck", _RULES), os.path.dirname(path))
    except ValueError as error:
        raise DefaultsError(f"{path}: {error}") from None


def _values(table: dict[str, Any], folder: str) -> dict[str, Any]:
    """The table as fields of Defaults. Its paths are relative to `folder`."""
    for key, value in table.items():
        valid, wanted = _RULES[key]
        if not valid(value):
            raise ValueError(f"{key} in [tool.enginecheck] must be {wanted}, not {repr(value)[:100]}")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if targets := values.get("target"):
        targets = [targets] if isinstance(targets, str) else targets
        values["target"] = [name if name in (ALL, *shipped()) else os.path.join(folder, name) for name in targets]
    if "config" in values and "://" not in values["config"]:
        values["config"] = os.path.join(folder, values["config"])
    if "memory" in values:
        values["memory"] = parse_size(values["memory"])
    return values
