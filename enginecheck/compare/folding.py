"""Programs that differ only in what weights can make up for: a scale, a bias of zeros, a tied head, rope's pairs.

They are one model if each of B's weights is a multiple of A's, which looks at every value, and their logits agree,
which shows that the multiples cancel.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from enginecheck.compare.metrics import relative_error
from enginecheck.compare.programs import Compared
from enginecheck.compare.rounding import ARITHMETIC
from enginecheck.compare.runs import interpreted
from enginecheck.compare.weights import Distance, WeightReader, measure
from enginecheck.examine.examined import Examined
from enginecheck.loader import Progress
from enginecheck.program import TracedTensor as Node
from enginecheck.refusals import Findings
from enginecheck.refusals.comparison import Difference

_TOKENS = 64
_TOLERANCE = 1e-4  # as for `fix`'s exact rewrites

Distances = dict[tuple[Node, Node], Distance]


class Folded(NamedTuple):
    """The differences that remain, and the distances that count."""

    differences: list[Difference]
    distances: Distances


def fold(
    sides: Sequence[Examined],
    readers: Sequence[WeightReader],
    compared: Compared,
    plain: Distances,
    findings: Findings,
    progress: Progress | None,
) -> Folded:
    """Decide from the weights which differences are real. `plain` has the weights' distances as they are stored."""
    different = Folded([replace(each, certain=True) for each in compared.differences], plain)
    if any(piece.values.any() for side, node in compared.lone_biases for piece in readers[side].term(node)):
        return different
    what = ", ".join(dict.fromkeys(each.what for each in compared.differences))
    if not (moved := [pair for pair, each in plain.items() if _is_beyond(each)]):
        if any(each.code not in ("diff.bias", "diff.tying") for each in compared.differences):
            return different
        findings.note("diff.folded", f"the programs differ ({what}), but not with these weights")
        return Folded([], plain)
    scaled = dict(plain)
    for pair in moved:
        order = compared.orders.get(pair[0])
        factor = (measure(*pair, readers[0], readers[1], 1.0, order) if order else plain[pair]).multiple
        if not factor or not math.isfinite(factor):
            return different
        scaled[pair] = measure(pair[0], pair[1], readers[0], readers[1], factor, order)
        if _is_beyond(scaled[pair]):
            return different
    error = _logit_error(sides, progress)
    if error is not None and error <= _TOLERANCE:
        message = f"the programs differ ({what}), and the weights make up for it: the logits agree to {error:.1g}"
        findings.note("diff.folded", message)
        return Folded([], scaled)
    if error is not None and all(each.apart <= ARITHMETIC**2 * each.size for each in scaled.values()):
        return different
    outcome = "" if error is None else f", but with their rounding the logits are {error:.2g} apart"
    findings.note("diff.cannot-tell", f"diff cannot tell: each weight is a multiple of the other's{outcome}")
    return Folded(compared.differences, scaled)


def _is_beyond(found: Distance) -> bool:
    return found.judged("", "").excess is not None


def _logit_error(sides: Sequence[Examined], progress: Progress | None) -> float | None:
    """None unless both are language models."""
    plans = [side.plan for side in sides if side.plan and side.traced.generates]
    if len(plans) < 2:
        return None
    count = min(_TOKENS, *(plan.context or 1 for plan in plans))
    ids = np.random.default_rng(0).integers(plans[0].graph.output.size(), size=count).tolist()
    want, got = (interpreted(side, plan, ids, progress).logits for side, plan in zip(sides, plans, strict=True))
    return relative_error(want, got)
