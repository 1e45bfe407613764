"""What a checkpoint is made of: its units along the stream, with equal layers as one."""

from itertools import groupby
from typing import NamedTuple

from enginecheck.lowering import Plan
from enginecheck.lowering.admission import step_needs
from enginecheck.lowering.descent import Step
from enginecheck.refusals.features import features

# A unit's description says these already, or they go without saying.
_PLAIN = ("activation.", "block.residual", "norm.rms", "norm.layer", "norm.before-block", "norm.final", "ffn.gated")


class UnitSummary(NamedTuple):
    """A unit on the stream. `features` are the codes that a target must list, and `variants` the notable ones."""

    description: str
    variants: tuple[str, ...]
    features: tuple[str, ...]


class Stage(NamedTuple):
    """The units of each of `layers`; with no layers, a unit before, between or after them."""

    layers: list[int]
    units: tuple[UnitSummary, ...]


def stages(plan: Plan) -> list[Stage]:
    """The plan from first to last. A layer that equals an earlier one is listed with it."""
    found: list[Stage] = []
    alike: dict[tuple[UnitSummary, ...], Stage] = {}
    for layer, steps in groupby(plan.steps, lambda step: step.layer):
        units = tuple(_described(step) for step in steps)
        if layer is None:
            found += [Stage([], (unit,)) for unit in units]
        elif units in alike:
            alike[units].layers.append(layer)
        else:
            found.append(alike.setdefault(units, Stage([layer], units)))
    return found


def _described(step: Step) -> UnitSummary:
    unit, needed = step.unit, step_needs(step)
    notable = [need for need in needed if not (need.code.endswith(".unit") or need.code.startswith(_PLAIN))]
    variants = dict.fromkeys(features()[need.code].what.format(need.figure) for need in notable)
    return UnitSummary(unit.describe(), tuple(variants), tuple(sorted({need.code for need in needed})))
