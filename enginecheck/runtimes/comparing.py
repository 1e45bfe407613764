"""Whether an engine's reading of a checkpoint is the same model: examine the reading, and compare the two programs."""

from typing import NamedTuple

from enginecheck.compare.checkpoints import side
from enginecheck.compare.programs import Side, compare_programs
from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.examine.options import Options
from enginecheck.lowering import Plan
from enginecheck.refusals import Findings, Refusal, UnreadTensor
from enginecheck.runtimes.runtime import ReadError, Reading, Runtime


class ReadingResult(NamedTuple):
    """`thresholds` has, for a drift that may need a long text, the lengths up to which it may not show."""

    findings: Findings
    thresholds: dict[Refusal, set[int]]


def compare_reading(runtime: Runtime) -> ReadingResult:
    """What the engine would stop at, and what it would silently compute in another way."""
    try:
        reading = runtime.reads()
    except ReadError as error:
        return ReadingResult(Findings([error.refusal]), {})
    return _compare(runtime.examined, reading) if reading else ReadingResult(Findings(), {})


def _compare(examined: Examined, reading: Reading) -> ReadingResult:
    found, context = Findings(), (examined.plan and examined.plan.context) or 1
    theirs = examine_checkpoint(
        reading.checkpoint, Options(context=context, config_only=not reading.checkpoint.tensors)
    )
    plan, faults = theirs.plan, reading.faults(theirs)
    by_key: dict[tuple[str, str | None], Refusal] = {}
    for refusal in map(reading.unloadable, (*faults, *theirs.unlowered)):
        by_key.setdefault((refusal.code, refusal.key), refusal)
    found.refusals += by_key.values()
    if theirs.unlowered or not all(isinstance(each, UnreadTensor) for each in faults):
        return ReadingResult(found, {})  # the differences would only repeat those faults
    if not (plan and plan.steps and (ours := side(reading.original(examined), context))):
        return ReadingResult(found, {})
    gguf = reading.checkpoint.container == "gguf"
    compared, thresholds = compare_programs(ours, Side(plan, gguf, (), reading.generated.__getitem__)), {}
    if gguf and examined.traced.encodes:
        from enginecheck.compare.tasks import compare_tasks

        compared.differences += compare_tasks(examined, theirs, compared, found)
    for difference in compared.differences:
        if reading.makes_up_for(difference):
            continue
        if not (faults and difference.code == "diff.bias"):  # an unread bias is refused already
            found.refuse(refusal := reading.drift(difference))
            thresholds[refusal] = _thresholds(difference.code, ours.plan) | _thresholds(difference.code, plan)
    found.refusals += reading.hidden_drifts(ours.plan)
    found.notes += map(reading.near, compared.near)
    return ReadingResult(found, thresholds)


def _thresholds(code: str, plan: Plan) -> set[int]:
    """The lengths beyond which a plan's masks or ropes begin to act."""
    if code == "diff.window":
        masks = {node.attrs["mask"] for node in plan.graph if "mask" in node.attrs}
        return {length for mask in masks for length in (mask.window, mask.chunk) if length}
    if code == "diff.rope":
        ropes = {node.attrs["rope"] for node in plan.graph if node.op == "rope"}
        return {rope.original for rope in ropes if rope.scaling in ("dynamic", "longrope") and rope.original}
    return set()
