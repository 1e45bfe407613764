"""The smallest target for some models, and a target as the TOML that `load_target` reads."""

import re
import textwrap
from collections.abc import Iterable, Mapping

from enginecheck.loader import TensorInfo
from enginecheck.loader.formats.types import DECODABLE, GGML_TYPES
from enginecheck.lowering.admission import needs, roles, sizes
from enginecheck.lowering.plan import Plan
from enginecheck.lowering.target import ROLES, SCHEMA, Target, implied_runtime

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
        features.update(need.code for step in plan.steps for need in needs(step.unit))
        for role, names, _ in roles(plan.graph):
            formats[role].update(tensors[each].format for each in names if each in tensors)
        for size, values in sizes(plan.steps, plan.context).items() if limits else ():
            largest[size] = max(largest.get(size, 1), *values)
    listed = {role: frozenset(found & _WEIGHT_FORMATS) for role, found in formats.items()}
    return Target(name, description, frozenset(features), listed, largest)


def to_toml(target: Target) -> str:
    """A whole target file, which extends no other."""
    lines = [f"schema = {SCHEMA}", f"name = {_string(target.name)}", f"description = {_string(target.description)}"]
    if target.runtime or implied_runtime(target.name, target.description):
        lines.append(f"runtime = {_string(target.runtime)}")
    tables = {
        "units": {unit: _array(variants) for unit, variants in target.units().items()},
        "formats": {role: _array(sorted(target.formats[role])) for role in target.formats},
        "limits": {name: str(figure) for name, figure in sorted(target.limits.items())},
        "multiples": {name: str(figure) for name, figure in sorted(target.multiples.items())},
    }
    for name, table in tables.items():
        if table:
            lines += ["", f"[{name}]", *(f"{key} = {value}" for key, value in table.items())]
    return "\n".join(lines) + "\n"


def _string(text: str) -> str:
    # TOML has no way to write a lone surrogate. The hash sign is escaped for the sake of CI logs.
    chars = text.encode(errors="replace").decode()
    return '"' + "".join(c if c.isprintable() and c not in '"\\#' else f"\\U{ord(c):08X}" for c in chars) + '"'


def _array(names: Iterable[str]) -> str:
    items = ", ".join(map(_string, names))
    if len(items) <= 60:
        return f"[{items}]"
    lines = textwrap.fill(f"{items},", 80, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False)
    return f"[\n{lines}\n]"
