"""The smallest target for some models, and a target as the TOML that `load_target` reads."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.types import DECODABLE, GGML_TYPES
from enginecheck.lowering.admission import roles, sizes, step_needs
from enginecheck.lowering.plan import Plan
from enginecheck.lowering.target import ROLES, SCHEMA, Target, implied_runtime
from enginecheck.program.task import NAMES

_WIDTH = 98
# Plain integers mean nothing without scales, and an unknown type has no name that a target could list.
_WEIGHT_FORMATS = DECODABLE | {each.name for each in GGML_TYPES.values() if not re.fullmatch(r"I\d+", each.name)}


def smallest_target(
    name: str, description: str, models: Iterable[tuple[Plan, Mapping[str, TensorInfo]]], limits: bool = False
) -> Target:
    """Just the features and formats that the plans need with their tensors; with `limits`, their largest sizes too."""
    features: set[str] = set()
    formats: dict[str, set[str]] = {role: set() for role in ROLES}
    largest: dict[str, int] = {}
    for plan, tensors in models:
        features.update(need.code for step in plan.steps for need in step_needs(step))
        for role, names, _ in roles(plan.graph):
            formats[role].update(tensors[each].format for each in names if each in tensors)
        for size, values in sizes(plan.steps, plan.context).items() if limits else ():
            if size != "kv_heads":  # `heads` bounds them
                largest[size] = max(largest.get(size, 1), *values)
    listed = {role: frozenset(found & _WEIGHT_FORMATS) for role, found in formats.items()}
    return Target(name, description, frozenset(features), listed, largest)


def to_toml(target: Target, extends: str = "") -> str:
    """A target file in the oldest schema that can hold it. With `extends`, it leaves the lists to that target."""
    lists = {} if extends else _lists(target)
    newer = extends or target.sets or target.families or target.measured or target.allowed_families is not None
    newer = newer or "kv_heads" in (*target.limits, *target.multiples) or target.tasks != Target.tasks
    start: dict[str, Any] = {"schema": SCHEMA if newer else 1, "name": target.name, "description": target.description}
    if extends:
        start["extends"] = extends
    if target.runtime or implied_runtime(target.name, target.description):
        start["runtime"] = target.runtime
    if target.tasks != Target.tasks:
        start["tasks"] = [name for name in NAMES if name in target.tasks]
    if target.allowed_families is not None:
        start["allowed_families"] = sorted(target.allowed_families)
    lines = [*_entries(start), *(line for name, table in lists.items() if table for line in _table([name], table))]
    if target.measured:
        lines += _table(["measured"], {key: value for key, value in vars(target.measured).items() if value})
    for name, family in sorted(target.families.items()):
        entries = {key: value for key, value in vars(family).items() if value and key != "lists"}
        for key, table in (each for own in family.lists for each in own.items()):
            entries[key] = {**entries.get(key, {}), **table}
        lines += _table(name.split(".", 1), entries)
    return "\n".join(lines) + "\n"


def _lists(target: Target) -> dict[str, Mapping[str, Any]]:
    return {
        "units": target.units(),
        "formats": {role: sorted(target.formats[role]) for role in target.formats},
        "limits": dict(sorted(target.limits.items())),
        "multiples": dict(sorted(target.multiples.items())),
        "sets": {name: sorted(values) for name, values in sorted(target.sets.items())},
    }


def _table(path: list[str], table: Mapping[str, Any]) -> list[str]:
    return ["", f"[{'.'.join(map(_key, path))}]", *_entries(table)]


def _entries(table: Mapping[str, Any], start: str = "") -> Iterator[str]:
    """An inner table has dotted keys, so that a family is one block."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value:
            yield from _entries(value, f"{start}{_key(key)}.")
        else:
            yield f"{start}{_key(key)} = {_value(value)}"


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _string(name)


def _value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return _array(list(map(_value, value)))
    return _string(value) if isinstance(value, str) else json.dumps(value)


def _string(text: str) -> str:
    # TOML has no way to write a lone surrogate. The hash sign is escaped for the sake of CI logs.
    chars = text.encode(errors="replace").decode()
    return '"' + "".join(c if c.isprintable() and c not in '"\\#' else f"\\U{ord(c):08X}" for c in chars) + '"'


def _array(items: list[str]) -> str:
    if len(short := ", ".join(items)) <= 60:
        return f"[{short}]"
    lines = ["   "]
    for item in items:
        lines.append(f"{lines.pop() if len(lines[-1] + item) < _WIDTH else '   '} {item},")
    return "\n".join(["[", *lines, "]"])
