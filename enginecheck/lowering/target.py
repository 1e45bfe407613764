"""Targets: what an engine computes, as a strict TOML allow-list."""

import os
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, reduce
from typing import Any, TypeVar

from enginecheck.loader.formats.types import DECODABLE, GGML_TYPES, SAFETENSORS_BITS, SPECIALISED
from enginecheck.lowering.family_tables import CONTAINERS, LISTS, FamilyTables, Measured, checked_entries, split_tables
from enginecheck.lowering.strict_toml import checked_table, read_toml, require_known
from enginecheck.program.task import NAMES as TASKS
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.features import features
from enginecheck.refusals.sizes import parse_size

SCHEMA = 2
ALL = "all"
ROLES = ("embedding", "matrix", "vector")
SIZES = ("experts", "ffn_size", "head_size", "heads", "hidden_size", "kv_heads", "vocabulary")
LIMITS = (*SIZES, "context", "layers", "memory")
FORMATS = DECODABLE | SAFETENSORS_BITS.keys() | {each.name for each in GGML_TYPES.values()}

_FOLDER = os.path.join(os.path.dirname(__file__), "targets")
_RUNTIMES = ("llama.cpp", "mlx", "ollama", "transformers", "vllm")
_MOST_PARENTS = 16
_TEXT_KEYS = ("name", "description", "extends", "runtime")
_LLAMA_CPP = "The llama.cpp in llama-cpp-python 0.3.38: whether it loads a GGUF, and whether conversion keeps a model."


class TargetError(ValueError):
    """There is no such target, or its file is not valid. The message names the cause."""


@dataclass(frozen=True)
class Target:
    """What is not listed here is refused. `features` holds codes such as "attention.sliding-window".

    `runtime` names the engine whose own rules apply beside these lists, such as "llama.cpp", or "" for none.
    `sets` has the only values that a size may take. `allowed_families` is None where any family will do.
    `tasks` are those of the models that take text or sound.
    """

    name: str
    description: str
    features: frozenset[str]
    formats: Mapping[str, frozenset[str]]
    limits: Mapping[str, int] = field(default_factory=dict)
    multiples: Mapping[str, int] = field(default_factory=dict)
    runtime: str = ""
    sets: Mapping[str, frozenset[int]] = field(default_factory=dict)
    allowed_families: frozenset[str] | None = None
    families: FamilyTables = field(default_factory=FamilyTables, repr=False)
    measured: Measured | None = None
    tasks: frozenset[str] = frozenset({"generate"})
    # What --target takes for it: a shipped name, or a path. A copy by `dataclasses.replace` has none.
    origin: str = field(default="", init=False, compare=False, repr=False)

    def units(self) -> dict[str, list[str]]:
        """The features as a target file lists them: each unit with its variants."""
        return _by_unit([code for code in features() if code in self.features])

    def for_family(self, container: str, family: str | None) -> "Target":
        """The target with that family's own lists in the place of the general ones."""
        table = self.families.of(container, family)
        return _with_origin(self.origin, reduce(_with_lists, table.lists, self)) if table and table.lists else self


TargetLike = str | os.PathLike[str] | Target
T = TypeVar("T", bound=TargetLike)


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
    if target == ALL:
        raise TargetError(f"{ALL!r} stands for several targets, and one is needed here: {', '.join(shipped())}")
    return _with_origin(os.fspath(target), _read(os.fspath(target)))


def selected(targets: Iterable[T]) -> list[T | str]:
    """The targets, with every shipped one in the place of "all"."""
    return [each for target in targets for each in (shipped() if target == ALL else [target])]


def relabelled(target: Target, name: str) -> Target:
    """The same target, with the same origin, under another name."""
    return _with_origin(target.origin, replace(target, name=name))


@cache
def _shipped(name: str) -> Target:
    with open(shipped_path(name), encoding="utf-8") as file:
        start, tables = split_tables(file.read())
    return _with_origin(name, replace(_parse(tomllib.loads(start), file.name), families=tables))


def _with_origin(origin: str, target: Target) -> Target:
    object.__setattr__(target, "origin", without_secrets(origin))
    return target


def implied_runtime(name: str, description: str) -> str:
    """The runtime of a file that neither states nor inherits one. Older copies of llama.cpp.toml lack the key."""
    return "llama.cpp" if name == "llama.cpp" or description == _LLAMA_CPP else ""


def _read(path: str, children: tuple[str, ...] = ()) -> Target:
    """`children` are the files that extend this one."""
    if not os.path.isfile(path):
        raise TargetError(
            f"there is no target {without_secrets(path)!r}: give one of {', '.join(shipped())}, or a TOML file"
        )
    try:
        return _parse(read_toml(path), path, children)
    except ValueError as error:
        raise TargetError(f"target {path}: {error}") from None


def _parse(document: dict[str, Any], path: str, children: tuple[str, ...] = ()) -> Target:
    if isinstance(schema := document.get("schema", SCHEMA), str):
        raise ValueError(f"schema must be a number without quotes, not {schema[:100]!r}")
    if type(schema) is not int or not 1 <= schema <= SCHEMA:
        raise ValueError(f"schema {schema!r} is not one that this release reads (1 to {SCHEMA})")
    keys = ("schema", *_TEXT_KEYS, "tasks", "allowed_families", *LISTS, "measured", *CONTAINERS.values())
    require_known(document, keys, "key")
    name, description, parent, runtime = texts = [document.get(key, "") for key in _TEXT_KEYS]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError("name, description, extends and runtime must be strings")
    require_known([runtime] if runtime else [], _RUNTIMES, "runtime")
    base = _parent(parent, path, children)
    if "runtime" not in document:
        runtime = base.runtime or implied_runtime(name, description)
    base = replace(base, features=frozenset(code for code in base.features if features()[code].schema <= schema))
    if document.get("schema") == 1 or runtime == "llama.cpp":  # neither was written with these schemes in mind
        base = replace(base, formats={role: own.difference(SPECIALISED) for role, own in base.formats.items()})
    name = name or os.path.splitext(os.path.basename(path))[0]
    if runtime != base.runtime:  # one engine's towers say nothing of another's
        base = replace(base, features=frozenset(code for code in base.features if not code.startswith("vision-tower.")))
    inherited = base.tasks if runtime == base.runtime else Target.tasks  # one engine's say nothing of another's
    tasks = frozenset(_names(document["tasks"], TASKS, "tasks")) if "tasks" in document else inherited
    target = replace(_with_lists(base, document), name=name, description=description, runtime=runtime, tasks=tasks)
    return _with_families(target, document)


def _parent(name: str, path: str, children: tuple[str, ...]) -> Target:
    """A shipped target, or a file by its path from the folder of the one that extends it."""
    if not name:
        return Target("", "", frozenset(), dict.fromkeys(ROLES, frozenset()))
    if name in shipped():
        return _shipped(name)
    file, children = os.path.join(os.path.dirname(path), name), (*children, os.path.realpath(path))
    if not os.path.isfile(file):
        if name.endswith(".toml"):
            raise ValueError(f"there is no target to extend at {file}")
        require_known([name], shipped(), "target to extend")
    if os.path.realpath(file) in children:
        raise ValueError(f"it extends {name}, which leads back to itself")
    if len(children) > _MOST_PARENTS:
        raise ValueError(f"more than {_MOST_PARENTS} files extend each other")
    return _read(file, children)


def _with_lists(base: Target, document: Mapping[str, Any]) -> Target:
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
    return replace(
        base,
        features=frozenset(codes & features().keys()),
        formats=formats,
        limits={**base.limits, **_numbers(document, "limits", LIMITS)},
        multiples={**base.multiples, **_numbers(document, "multiples", SIZES)},
        sets={**base.sets, **_sets(document)},
    )


def _with_families(target: Target, document: Mapping[str, Any]) -> Target:
    if "allowed_families" in document:
        target = replace(
            target, allowed_families=frozenset(_names(document["allowed_families"], None, "allowed_families"))
        )
    if "measured" in document:
        old = target.measured or Measured()
        target = replace(target, measured=replace(old, **checked_entries(document["measured"], old, "measured")))
    target = replace(target, families=target.families.extended(document))
    for name in (f"{group}.{family}" for group in CONTAINERS.values() for family in document.get(group, ())):
        try:
            reduce(_with_lists, target.families[name].lists, target)
        except ValueError as error:
            raise ValueError(f"in [{name}]: {error}") from None
    return target


def _by_unit(codes: Collection[str]) -> dict[str, list[str]]:
    units: dict[str, list[str]] = {}
    for code in codes:
        unit, _, variant = code.partition(".")
        units.setdefault(unit, []).extend([] if variant == "unit" else [variant])
    return units


def _names(value: object, allowed: Collection[str] | None, where: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError(f"{where} must be a list of strings")
    require_known(value, value if allowed is None else allowed, f"entry in {where}")
    return value


def _numbers(document: Mapping[str, Any], name: str, allowed: Collection[str]) -> dict[str, int]:
    table = dict(checked_table(document, name, allowed))
    if isinstance(table.get("memory"), str):
        table["memory"] = parse_size(table["memory"])
    for key, value in table.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{name}.{key} must be a whole number above 0, not {value!r}")
    return table


def _sets(document: Mapping[str, Any]) -> dict[str, frozenset[int]]:
    table = checked_table(document, "sets", SIZES)
    for key, values in table.items():
        if not (isinstance(values, list) and values and all(type(each) is int and each > 0 for each in values)):
            raise ValueError(f"sets.{key} must be a list of whole numbers above 0, such as [64, 128]")
    return {key: frozenset(values) for key, values in table.items()}
