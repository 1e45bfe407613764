"""A tower on a seeded picture: the engine or another checkpoint beside the reference interpreter."""

from contextlib import closing

import numpy as np

from enginecheck.compare.metrics import relative_error
from enginecheck.compare.parts import tower_pairs
from enginecheck.engine.calls import Floats
from enginecheck.engine.vision.tower import TowerRunner
from enginecheck.examine.examined import Examined
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.program.interpreter import steps
from enginecheck.program.pictures import Geometry
from enginecheck.refusals.verification import UnitError

_SQUARES = (7, 10)  # down and across a picture of any size: more than a window each way, and no multiple of one


def _picture(tower: Geometry, patches: int) -> Floats:
    """Waves and noise, in the range that processors give."""
    most = max(int(patches**0.5) // tower.merge, 1)
    height, width = ((tower.side or min(each, most) * tower.merge) * tower.patch for each in _SQUARES)
    random, (y, x) = np.random.default_rng(0), np.ogrid[:height, :width]
    a, b = random.uniform(-0.05, 0.05, (2, tower.channels, 1, 1))
    return np.asarray(
        0.7 * np.sin(a * y + b * x) + random.uniform(-0.3, 0.3, (tower.channels, height, width)), np.float32
    )


def _interpreted(examined: Examined, plan: Plan, pixels: Floats) -> list[Floats]:
    """The output of each step."""
    outputs = {step.output for step in plan.steps}
    with closing(Weights(examined.checkpoint, examined.options.progress)) as weights, np.errstate(all="ignore"):

        class Values:
            def __getitem__(self, name: str) -> Floats:
                return pixels if name == "pixels" else weights.array(name)

        return [value for node, value in steps(plan.graph, Values()) if node in outputs]


def tower_errors(tested: Examined, reference: Examined, backend: str | None, threads: int | None) -> list[UnitError]:
    """The error after each unit, the last being that of the rows. With no `backend`, both are interpreted."""
    for first, second in tower_pairs(tested, reference):
        ours, theirs = first.program, second.program
        if not ours or not theirs or ours.geometry != theirs.geometry or len(ours.plan.steps) != len(theirs.plan.steps):
            continue
        pixels = _picture(ours.geometry, ours.plan.context or 1)
        want = _interpreted(reference, theirs.plan, pixels)
        if backend is None:
            got = _interpreted(tested, ours.plan, pixels)
        else:
            with closing(TowerRunner(ours.plan, Weights(tested.checkpoint), backend, threads, tapped=True)) as runner:
                rows, *taps = runner(pixels)
            got = [*taps, rows]
        if [each.shape for each in got] == [each.shape for each in want]:
            pairs = zip(ours.plan.steps, got, want, strict=True)
            return [UnitError(step.layer, step.unit.describe(), relative_error(b, a)) for step, a, b in pairs]
    return []
