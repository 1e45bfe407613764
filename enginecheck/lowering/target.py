"""Targets: what an engine computes, as a strict TOML allow-list."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from enginecheck.loader.formats.types import DECODABLE, GGML_TYPES, SAFETENSORS_BITS
from enginecheck.lowering.strict_toml import checked_table, read_toml, require_known
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.features import features
from enginecheck.refusals.sizes import parse_size

SCHEMA = 1
ROLES = ("embedding", "matrix", "vector")
SIZES = ("experts", "ffn_size", "head_size", "heads", "hidden_size", "vocabulary")
LIMITS = (*SIZES, "context", "layers", "memory")
FORMATS = DECODABLE | SAFETENSORS_BITS.keys() | {each.name for each in GGML_TYPES.values()}

_FOLDER = os.path.join(os.path.dirname(__file__), "targets")
_RUNTIMES = ("llama.cpp",)
_TEXT_KEYS = ("name", "description", "extends", "runtime")
_LLAMA_CPP = "The llama.cpp in llama-cpp-python 0.3.38: whether it loads a GGUF, and whether conversion keeps a model."


class TargetError(ValueError):
    """There is no such target, or its file is not valid. The message names the cause."""


@dataclass(frozen=True)
class Target:
    """What is not listed here is refused. `features` holds codes such as "attention.sliding-window".

    `runtime` names the engine whose own rules apply beside these lists: "llama.cpp", or "" for none.
    """

    name: str
    description: str
    features: frozenset[str]
    formats: Mapping[str, frozenset[str]]
    limits: Mapping[str, int] = field(default_factory=dict)
    multiples: Mapping[str, int] = field(default_factory=dict)
    runtime: str = ""
    # What --target takes for it: a shipped name, or a path. A copy by `dataclasses.replace` has none.
    origin: str = field(default="", init=False, compare=False, repr=False)

    def units(self) -> dict[str, list[str]]:
        """The features as a target file lists them: each unit with its variants."""
        return _by_unit([code for code in features() if code in self.features])


TargetLike = str | os.PathLike[str] | Target


def shipped() -> list[str]:
    """The names of the targets that come with the package."""
    return sorted(name.removesuffix(".toml") for name in os.listdir(_FOLDER) if name.endswith(".toml"))


def shipped_path(name: str) -> str:
    """The file of a target that comes with the package."""
    return os.path.join(_FOLDER, f"{name}.toml")


def load_target(target: TargetLike) -> Target:
    """A shipped target by name, or a TOML file by path. A Target is returned as it is."""
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and target in shipped():
        return _shipped(target)
    return _with_origin(os.fspath(target), _read(os.fspath(target)))


def relabelled(target: Target, name: str) -> Target:
    """The same target, with the same origin, under another name."""
    return _with_origin(target.origin, replace(target, name=name))


@cache
def _shipped(name: str) -> Target:
    return _with_origin(name, _read(shipped_path(name)))


def _with_origin(origin: str, target: Target) -> Target:
    object.__setattr__(target, "origin", without_secrets(origin))
    return target


def implied_runtime(name: str, description: str) -> str:
    """The runtime of a file that neither states nor inherits one. Older copies of llama.cpp.toml lack the key."""
    return "llama.cpp" if name == "llama.cpp" or description == _LLAMA_CPP else ""


def _read(path: str) -> Target:
    if not os.path.isfile(path):
        raise TargetError(
            f"there is no target {without_secrets(path)!r}: give one of {', '.join(shipped())}, or a TOML file"
        )
    try:
        return _parse(read_toml(path), os.path.splitext(os.path.basename(path))[0])
    except ValueError as error:
        raise TargetError(f"target {path}: {error}") from None


def _parse(document: dict[str, Any], stem: str) -> Target:
    if isinstance(schema := document.get("schema", SCHEMA), str):
        raise ValueError(f"schema must be a number without quotes, not {schema[:100]!r}")
    if schema != SCHEMA or type(schema) is not int:
        raise ValueError(f"schema {schema!r} is not one that this release reads ({SCHEMA})")
    require_known(document, ("schema", *_TEXT_KEYS, "units", "formats", "limits", "multiples"), "key")
    name, description, parent, runtime = texts = [document.get(key, "") for key in _TEXT_KEYS]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("name, description, extends and runtime must be strings")
    require_known([runtime] if runtime else [], _RUNTIMES, "runtime")
    require_known([parent] if parent else [], shipped(), "target to extend")
    base = _shipped(parent) if parent else Target("", "", frozenset(), dict.fromkeys(ROLES, frozenset()))
    if "runtime" not in document:
        runtime = base.runtime or implied_runtime(name, description)

    offered, units = _by_unit(features()), base.units()
    for unit, variants in checked_table(document, "units", offered).items():
        if variants is False:
            units.pop(unit, None)
        else:
            units[unit] = _names(variants, offered[unit], f"units.{unit}")
    codes = {f"{unit}.{variant}" for unit, variants in units.items() for variant in ("unit", *variants)}

    formats = dict(base.formats)
    for role, names in checked_table(document, "formats", ROLES).items():
        formats[role] = frozenset(_names(names, FORMATS, f"formats.{role}"))
    limits = {**base.limits, **_numbers(document, "limits", LIMITS)}
    multiples = {**base.multiples, **_numbers(document, "multiples", SIZES)}
    listed = frozenset(codes & features().keys())
    return Target(name or stem, description, listed, formats, limits, multiples, runtime)


def _by_unit(codes: Collection[str]) -> dict[str, list[str]]:
    units: dict[str, list[str]] = {}
    for code in codes:
        unit, _, variant = code.partition(".")
        units.setdefault(unit, []).extend([] if variant == "unit" else [variant])
    return units


def _names(value: object, allowed: Collection[str], where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError(f"{where} must be a list of strings")
    require_known(value, allowed, f"entry in {where}")
    return value


def _numbers(document: dict[str, Any], name: str, allowed: Collection[str]) -> dict[str, int]:
    table = checked_table(document, name, allowed)
    if isinstance(table.get("memory"), str):
        table["memory"] = parse_size(table["memory"])
    for key, value in table.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name}.{key} must be a whole number above 0, not {value!r}")
    return table
