"""The command line's settings: `[tool.enginecheck]` in the nearest pyproject.toml. The library reads none."""

import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, NoReturn

from enginecheck.examine.devices import parse_gpu, parse_kv_dtype
from enginecheck.examine.options import PRECISIONS
from enginecheck.families.config import MOST
from enginecheck.lowering.strict_toml import checked_table, read_toml, require_known
from enginecheck.lowering.target import ALL, shipped
from enginecheck.refusals.catalogue import CAUSES, catalogue
from enginecheck.refusals.formats import FORMATS
from enginecheck.refusals.sizes import parse_size

_TABLE, _PER_PATH = "tool.enginecheck", "per-path"


class DefaultsError(ValueError):
    """The table is not valid. The message names the file and the key."""


class Defaults(NamedTuple):
    """A field for each flag that the table may set."""

    target: Sequence[str] = ("builtin",)
    format: str = "text"
    context: int | None = None
    config: str | None = None
    config_only: bool = False
    text_only: bool = False
    as_family: str | None = None
    deep: bool = False
    memory: int | str | None = None
    precision: str = "exact"
    sessions: int = 1
    tensor_parallel: int = 1
    kv_dtype: str | None = None
    gpu: str | float | None = None
    strict: bool = False
    ignore: Sequence[str] = ()
    base: str | None = None
    adapter: str | None = None
    mmproj: str | None = None
    fail_on: Sequence[str] = tuple(CAUSES)
    raised: Sequence[str] = ()
    jobs: int | None = None
    recursive: bool = False
    exclude: Sequence[str] = ()
    baseline: str | None = None


def _is_count(value: object) -> bool:
    return type(value) is int and 0 < value <= MOST


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) and each for each in value)


def _parse_family(value: object) -> str:
    from enginecheck.families.claims import parse_family

    return parse_family(value)


_BOOLEAN = (lambda value: isinstance(value, bool), "true or false")
_COUNT = (_is_count, "a whole number above 0")
_NAMES = (_is_names, "a list of strings")
_PATH = (lambda value: _is_names([value]), "a path")
_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "target": (lambda value: value and (_is_names(value) or _is_names([value])), "a target or a list of them"),
    "format": (lambda value: value in FORMATS, f"one of {', '.join(FORMATS)}"),
    "context": _COUNT,
    "config": _PATH,
    "config-only": _BOOLEAN,
    "text-only": _BOOLEAN,
    "as-family": (_parse_family, 'a family such as "llama"'),
    "deep": _BOOLEAN,
    "memory": (lambda value: type(value) in (int, str), 'a size such as "24GiB"'),
    "precision": (lambda value: value in PRECISIONS, " or ".join(PRECISIONS)),
    "sessions": _COUNT,
    "tensor-parallel": _COUNT,
    "kv-dtype": (parse_kv_dtype, 'a type such as "fp8"'),
    "gpu": (parse_gpu, 'a name such as "H100", or a capability such as 9.0'),
    "strict": _BOOLEAN,
    "ignore": _NAMES,
    "base": _PATH,
    "adapter": _PATH,
    "mmproj": _PATH,
    "fail-on": (lambda value: _is_names(value) or _is_names([value]), "a list of causes"),
    "raise": _NAMES,
    "jobs": _COUNT,
    "recursive": _BOOLEAN,
    "exclude": _NAMES,
    "baseline": _PATH,
    _PER_PATH: (
        lambda value: isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()),
        f'a table for each glob, as [{_TABLE}.{_PER_PATH}."models/chat-*"]',
    ),
}

_OF_THE_RUN = ("format", "jobs", "recursive", "exclude", "baseline", _PER_PATH)
_ADDED_TO = ("ignore", "raised")  # by the settings for a path; they replace any other value


class Settings:
    """The flags that were given, over the settings for a source's path, over the table, over the defaults."""

    def __init__(self, isolated: bool = False, **flags: Any) -> None:
        path = None if isolated else _nearest_pyproject(os.getcwd())
        self._folder = os.path.dirname(path) if path else os.getcwd()
        self._table, self._by_glob = _read(path) if path else ({}, {})
        self._flags = {name: value for name, value in flags.items() if value is not None and value != ()}
        self._merged: dict[tuple[str, ...], Defaults] = {}
        self.common = self._merge(())

    def of(self, source: str, root: str = "") -> Defaults:
        """The settings of a source, found below `root`. Sources that match the same globs get the same object."""
        if not self._by_glob:
            return self.common
        from enginecheck.cli.globs import matches

        names = self._names(source, root)
        return self._merge(tuple(glob for glob in self._by_glob if matches(glob, names)))

    def excludes(self, source: str, root: str = "") -> bool:
        """Whether a search leaves out a path below `root`."""
        if not self.common.exclude:
            return False
        from enginecheck.cli.globs import matches, names_of

        names = names_of(source, os.getcwd(), root) if "exclude" in self._flags else self._names(source, root)
        return any(matches(glob, names) for glob in self.common.exclude)

    @property
    def unmatched_globs(self) -> list[str]:
        """Those that no source so far has matched."""
        return [glob for glob in self._by_glob if not any(glob in globs for globs in self._merged)]

    def _names(self, source: str, root: str) -> list[str]:
        """A registry outside the project may be anywhere, so a glob may also start at its root."""
        from enginecheck.cli.globs import names_of

        inside = "://" not in root and os.path.join(os.path.abspath(root), "").startswith(
            os.path.join(self._folder, "")
        )
        return names_of(source, self._folder, "" if inside else root)

    def _merge(self, globs: tuple[str, ...]) -> Defaults:
        if globs not in self._merged:
            own = [self._by_glob[glob] for glob in globs]
            values: dict[str, Any] = {}
            for layer in (self._table, *own, self._flags):
                # Of these two, which exclude each other, the later one wins.
                values |= {"config_only": False} if layer.get("deep") else {}
                values |= {"deep": False} if layer.get("config_only") else {}
                values |= layer
            for name in _ADDED_TO:
                first = self._flags.get(name, self._table.get(name, ()))
                values[name] = tuple(dict.fromkeys([*first, *(each for layer in own for each in layer.get(name, ()))]))
            self._merged[globs] = Defaults(**values)
        return self._merged[globs]


def with_defaults(isolated: bool = False, source: str | None = None, **flags: Any) -> Defaults:
    """The settings of a command that takes one source."""
    settings = Settings(isolated, **flags)
    return settings.common if source is None else settings.of(source)


def parse_causes(names: Iterable[str]) -> list[str]:
    """The causes of --fail-on, each perhaps a list with commas. Raises ValueError for any other name."""
    given = [each.strip().lower() for name in names for each in name.split(",") if each.strip()]
    if given == ["none"]:
        return []
    if codes := [name for name in given if "." in name]:
        raise ValueError(f"{codes[0][:100]!r} is no cause; --raise makes a note or a warning fail by its code")
    require_known(given or [""], CAUSES, "cause")
    return [cause for cause in CAUSES if cause in given]


def parse_raised(patterns: Iterable[str]) -> tuple[str, ...]:
    """The codes that --raise names. Raises ValueError for a pattern that fits no note or warning."""
    codes: list[str] = []
    for pattern in (each.strip() for name in patterns for each in name.split(",")):
        notices = [code for code, entry in catalogue().items() if entry.kind in ("note", "warning")]
        if pattern in catalogue() and pattern not in notices:
            raise ValueError(f"{pattern!r} is no note or warning; --fail-on chooses which refusals fail")
        codes += [code for code in notices if fnmatchcase(code, pattern)] or _unknown_code(pattern, notices)
    return tuple(dict.fromkeys(codes))


def _unknown_code(pattern: str, notices: Sequence[str]) -> NoReturn:
    from difflib import get_close_matches

    near = get_close_matches(pattern[:100], notices, 1)
    hint = f"did you mean {near[0]!r}?" if near else "`enginecheck explain` lists them"
    raise ValueError(f"no note or warning has the code {pattern[:100]!r}; {hint}")


def _nearest_pyproject(folder: str) -> str | None:
    while not os.path.isfile(path := os.path.join(folder, "pyproject.toml")):
        if folder == (folder := os.path.dirname(folder)):
            return None
    return path


def _read(path: str) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The table's own values, and those for each glob."""
    try:
        document = read_toml(path, only_if_it_names="enginecheck")  # another tool's broken file must not stop a check
        values = _values(checked_table(document, _TABLE, _RULES), _TABLE, os.path.dirname(path))
        by_glob = {}
        for glob, table in values.pop("per_path", {}).items():
            name = f'{_TABLE}.{_PER_PATH}."{glob[:200]}"'
            if misplaced := [key for key in table if key in _OF_THE_RUN]:
                raise ValueError(f"{misplaced[0]} in [{name}] holds for the whole run; set it in [{_TABLE}]")
            if any(isinstance(value, dict) for value in table.values()):
                raise ValueError(f"[{name}] holds a table; put quotes around a glob that has a dot")
            require_known(table, _RULES.keys() - _OF_THE_RUN, f"key in [{name}]")
            by_glob[glob] = _values(table, name, os.path.dirname(path))
        return values, by_glob
    except ValueError as error:
        raise DefaultsError(f"{path}: {error}") from None


def _values(table: dict[str, Any], name: str, folder: str) -> dict[str, Any]:
    """A table as fields of Defaults. Its paths are relative to `folder`."""
    parsers: dict[str, Callable[[Any], object]] = {
        "target": lambda value: [_target(each, folder) for each in _as_list(value)],
        "config": lambda value: value if "://" in value else os.path.join(folder, value),
        "base": lambda value: _source(value, folder),
        "adapter": lambda value: _source(value, folder),
        "mmproj": lambda value: _source(value, folder),
        "baseline": lambda value: os.path.join(folder, value),
        "memory": parse_size,
        "fail-on": lambda value: parse_causes(_as_list(value) or ["none"]),
        "raise": parse_raised,
    }
    values = {}
    for key, value in table.items():
        valid, wanted = _RULES[key]
        try:
            is_valid = valid(value)
            values["raised" if key == "raise" else key.replace("-", "_")] = (
                parsers[key](value) if is_valid and key in parsers else value
            )
        except ValueError as error:
            raise ValueError(f"{key} in [{name}]: {error}") from None
        if not is_valid:
            raise ValueError(f"{key} in [{name}] must be {wanted}, not {repr(value)[:100]}")
    return values


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _target(name: str, folder: str) -> str:
    return name if name in (ALL, *shipped()) else os.path.join(folder, name)


def _source(source: str, folder: str) -> str:
    """As on the command line, `org/name` is the hub's unless there is a folder `org`."""
    if "://" in source or source.startswith("~"):
        return source
    first, slash, _ = source.partition("/")
    if slash and first and not os.path.lexists(os.path.join(folder, first)):
        return source
    return os.path.normpath(os.path.join(folder, source))
