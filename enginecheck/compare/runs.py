"""One model's logits and its stream after each unit, from the engine or from the reference interpreter."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from enginecheck.engine.calls import Floats
from enginecheck.engine.engine import Engine
from enginecheck.examine.examined import Examined
from enginecheck.loader import Progress
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan
from enginecheck.program.interpreter import steps
from enginecheck.refusals import Report
from enginecheck.text.codec import Codec


class Run(NamedTuple):
    """`stream` has the output of each of the plan's steps but the head."""

    name: str
    logits: Floats
    stream: Sequence[Floats]


class _OnDemand:
    """Decodes a weight when the interpreter asks for it, and gives its mapped pages back."""

    def __init__(self, weights: Weights, inputs: Mapping[str, Any]) -> None:
        self._weights, self._inputs = weights, inputs

    def __getitem__(self, name: str) -> Floats:
        if name in self._inputs:
            return np.asarray(self._inputs[name])
        values = self._weights.array(name)
        self._weights[name].release()
        return values


def interpreted(
    examined: Examined, plan: Plan, ids: Sequence[int] | Mapping[str, Any], progress: Progress | None
) -> Run:
    """Op by op in NumPy, with no more in float32 at a time than one op's weights and a tied embedding.

    A program that takes more than `ids` is given its inputs by name.
    """
    outputs, found = {step.output for step in plan.steps}, []
    with closing(Weights(examined.checkpoint, progress)) as weights, np.errstate(all="ignore"):
        for node, value in steps(plan.graph, _OnDemand(weights, ids if isinstance(ids, Mapping) else {"ids": ids})):
            if node in outputs:
                found.append(value)
                if progress:
                    progress("Interpreting", len(found), len(outputs))
    return Run("the reference interpreter", found.pop(), found)


def on_engine(
    examined: Examined, plan: Plan, report: Report, ids: Sequence[int], backend: str, threads: int | None
) -> Run:
    """On the engine, with the same calls that `load` gives."""
    with closing(Weights(examined.checkpoint)) as weights:
        engine = Engine(plan, weights, report, lambda: Codec(examined.checkpoint), backend, threads, tapped=True)
    with engine:
        logits, *stream = engine.outputs(ids)
        return Run(f"the {engine.backend} engine", logits, stream)
