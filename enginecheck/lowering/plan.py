"""A program as a list of units, and the public `lower`."""

from dataclasses import dataclass

from enginecheck.lowering.admission import feature_refusals, limit_refusals
from enginecheck.lowering.descent import Step, descend
from enginecheck.lowering.target import TargetLike, load_target
from enginecheck.lowering.units.base import Unit
from enginecheck.lowering.units.stream import Block
from enginecheck.program import Graph
from enginecheck.program.batches import unflattened
from enginecheck.program.canonical import canonical
from enginecheck.refusals import Refusal, Refused, Report

__all__ = ["Plan", "Step", "find_units", "lower"]


@dataclass(frozen=True)
class Plan:
    """The units along the residual stream, first to last. Expanding them gives `graph`, which is canonical."""

    graph: Graph
    steps: tuple[Step, ...]
    context: int | None = None

    @property
    def units(self) -> tuple[Unit, ...]:
        """The steps' units, with each block replaced by the mixers and FFNs in it."""
        units: list[Unit] = []
        for step in self.steps:
            units += [branch.core for branch in step.unit.branches] if isinstance(step.unit, Block) else [step.unit]
        return tuple(units)

    @property
    def refill(self) -> int | None:
        """The length at whose passing a session drops its cache and computes all its tokens again, if there is one."""
        ropes = (node.attrs["rope"] for node in self.graph if node.op == "rope")
        return min((rope.original for rope in ropes if rope.refill), default=None)


def find_units(graph: Graph, context: int | None, whole: bool = False) -> tuple[Plan, list[Refusal]]:
    """The units that can be found, whatever the target, and a refusal for each stretch of the program that is none.

    An encoder takes its `whole` input in one step.
    """
    graph = canonical(graph, context)
    steps, refusals = descend(graph, whole=whole)
    return Plan(graph, tuple(steps), context), refusals


def lower(graph: Graph, target: TargetLike = "builtin", context: int | None = None) -> Plan:
    """The plan by which `target` computes `graph` on up to `context` tokens. Raises Refused with every reason."""
    allowed = load_target(target)
    plan, refusals = find_units(graph, context)
    if refusals and (batched := unflattened(plan.graph)) is not plan.graph:
        batched = canonical(batched, context)
        steps, fewer = descend(batched, reshaped=True)
        if steps and len(fewer) < len(refusals):
            plan, refusals = Plan(batched, tuple(steps), context), fewer
    refusals += feature_refusals(plan.steps, allowed) + limit_refusals(plan.steps, allowed, context)
    if refusals:
        raise Refused(Report("a traced program", allowed.name, tuple(dict.fromkeys(refusals))))
    return plan
