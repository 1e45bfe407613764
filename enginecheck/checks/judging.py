"""Hold an examined checkpoint to one target, and gather every finding into a Report."""

import os
from collections.abc import Iterator
from dataclasses import replace

from enginecheck.examine.examined import Examined
from enginecheck.examine.sizing import held_tensors
from enginecheck.families.registry import GGUF_FAMILIES
from enginecheck.loader.formats.types import SPECIALISED
from enginecheck.lowering import Target
from enginecheck.lowering.admission import (
    family_refusals,
    feature_refusals,
    format_refusals,
    limit_refusals,
    task_refusal,
)
from enginecheck.program.task import EMBED
from enginecheck.refusals import Findings, Program, Refusal, Report
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.kinds import KINDS
from enginecheck.refusals.remedies import as_argument
from enginecheck.runtimes.findings import findings_on
from enginecheck.runtimes.fitting import fit_on
from enginecheck.runtimes.runtime import Runtime, runtime_for

_LEFT_OUT = ("tensor.left-out", "values.nan-left-out")
_ORDER = {kind: place for place, kind in enumerate(KINDS.values())}


def judge(examined: Examined, target: Target) -> Report:
    """The verdict for one target."""
    container, family = examined.checkpoint.container, examined.traced.family
    target = target.for_family(container, family)
    runtime = runtime_for(examined, target)
    unlisted = _claim_refusal(examined, target)
    if unlisted := unlisted or task_refusal(examined.traced.task, replace(target, tasks=runtime.tasks())):
        runtime = Runtime(examined, target)  # the engine's own rules are for other models
    found, lists = Findings(), runtime.lists()
    if family:
        found.refusals += family_refusals(
            [family, GGUF_FAMILIES.get(family, family)][: 1 + (container == "gguf")], lists
        )
    if unlisted:
        found.refuse(unlisted)
    embeds = examined.embedder and EMBED.name in runtime.tasks()
    if examined.embedder and embeds:
        found.refusals += judge(examined.embedder, target).refusals
    if examined.plan and not (unlisted and target.runtime):
        found.refusals += feature_refusals(examined.plan.steps, lists, examined.traced.keys)
        found.refusals += limit_refusals(examined.plan.steps, lists, examined.plan.context)
        reads_all = all(lists.formats[role].issuperset(SPECIALISED) for role in ("embedding", "matrix"))
        held = examined.traced.tensors if reads_all else held_tensors(examined)
        found.refusals += format_refusals(examined.plan.graph, held, lists)
        found.refusals += _part_refusals(examined, lists)
    memory, unfit = fit_on(examined, target)
    found.extend(unfit)
    found.extend(findings_on(runtime))
    towers = _account_towers(examined, lists, found)
    if examined.checkpoint.pipeline and examined.traced.generates and not embeds:
        towers["embedding"] = "the target does not list that task" if examined.embedder else "its modules are not known"
    out = "fixed.gguf" if examined.checkpoint.container == "gguf" else "fixed"
    named = _other_sources(examined)
    ordered = sorted(dict.fromkeys(found.refusals), key=lambda each: _ORDER[type(each)])
    refusals, waived = examined.waivers.split(
        each.with_placeholders(TARGET=target.origin or None, OUT=out, **named) for each in ordered
    )
    warnings, muted = examined.waivers.split(dict.fromkeys(found.warnings))
    notes = tuple(dict.fromkeys(found.notes))
    model = examined.model()
    unchecked = (*examined.unchecked, *runtime.unchecked(), *(["memory"] if examined.plan and not memory else []))
    unchecked += tuple(f"the {name} ({why})" for name, why in towers.items())
    findings = (refusals, warnings, notes, None, model, unchecked, waived + muted)
    claim = examined.checkpoint.claimed_family
    return Report(examined.source, target.name, *findings, memory, unchecked_parts=tuple(towers), claimed_family=claim)


def _claim_refusal(examined: Examined, target: Target) -> Refusal | None:
    if not (target.runtime and (family := examined.checkpoint.claimed_family)):
        return None
    why = f"{target.runtime} chooses its code by the stored config, and not by your claim that this is {family}"
    return Program(why, code="claim.other-engine", key="model_type").with_placeholders(FAMILY=family)


def _part_refusals(examined: Examined, lists: Target) -> Iterator[Refusal]:
    """What the target lacks for the streams beside the main one. Their layers are not the main one's, so go unnamed."""
    for part, plan in examined.other_parts(lists):
        lacking = feature_refusals([replace(step, layer=None) for step in plan.steps], lists, part.keys)
        for refusal in (*lacking, *limit_refusals(plan.steps, lists, None)):
            yield replace(refusal, detail="; ".join(filter(None, (refusal.detail, f"in the {part.name}"))))
        yield from format_refusals(plan.graph, examined.traced.tensors, lists)


def _account_towers(examined: Examined, lists: Target, found: Findings) -> dict[str, str]:
    """Add what the towers' own accounts found. Gives those that are not checked, each with the reason."""
    unchecked = {}
    for tower in examined.towers if examined.plan else ():
        judged = tower.on(lists)
        if judged.unchecked:
            unchecked[tower.name] = judged.unchecked
        else:  # the text's account left it out, and this one does not
            read = judged.part.graph.weights if judged.part else ()
            for notices, names in ((found.notes, tower.members), (found.warnings, read)):
                notices[:] = [each for each in notices if not (each.code in _LEFT_OUT and each.key in names)]
        found.extend(judged.findings)
    return unchecked


def _other_sources(examined: Examined) -> dict[str, str]:
    """What remedies name beside the source: the base and the adapter that were given, and the source's folder."""
    source = examined.source
    given = {"BASE": examined.options.base, "ADAPTER": examined.options.adapter}
    given["FOLDER"] = (os.path.dirname(source) or os.curdir) if os.path.isfile(source) else source
    return {name: as_argument(without_secrets(value)) for name, value in given.items() if value is not None}
