"""The remedy for what a target does not list: the line that its file would need."""

import json
from collections.abc import Iterable
from dataclasses import replace

from enginecheck.lowering.target import Target, shipped
from enginecheck.refusals.catalogue import catalogue


def feature_lines(target: Target, codes: Iterable[str]) -> list[str]:
    """The lines under [units] that list `codes` beside what the target has of their units."""
    codes = set(codes)
    units = replace(target, features=target.features | codes).units()
    needed = {code.partition(".")[0] for code in codes}
    return [f"{unit} = {json.dumps(variants)}" for unit, variants in units.items() if unit in needed]


def format_lines(target: Target, format: str, roles: Iterable[str]) -> list[str]:
    """The lines under [formats] that list `format` in `roles`."""
    return [f"{role} = {json.dumps([*sorted(target.formats[role]), format])}" for role in sorted(roles)]


def listing(code: str, target: Target, table: str, lines: Iterable[str]) -> str:
    """The remedy that adds `lines` to the target, then the code's own. A known engine's lists are not for editing."""
    own, listed = catalogue()[code].remedy, " and ".join(f"`{line}`" for line in lines)
    if target.runtime or target.origin == "builtin" or not listed:
        return f"{own} An engine other than `TARGET` may compute the model as it is.".strip()
    start = ": `enginecheck targets show TARGET` prints a file to edit" * (target.origin in shipped())
    caution = f"A target must list only what its engine computes{start}."
    place = f"under [{table}]" if table else "at the top of the target's file"
    return " ".join(filter(None, (f"List it {place}: {listed}.", own, caution)))
