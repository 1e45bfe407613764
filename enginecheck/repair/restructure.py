"""Chooses the layout in which the target takes a model, and says what moving there changes."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain

from enginecheck.lowering import Plan, Target
from enginecheck.lowering.admission import needs
from enginecheck.lowering.units.base import leaf
from enginecheck.lowering.units.stream import Embedding, Head
from enginecheck.refusals.sizes import in_bytes
from enginecheck.refusals.words import counted
from enginecheck.repair import layouts
from enginecheck.repair.assembly import Assembly, NoEquivalent
from enginecheck.repair.layouts import CandidateLayout
from enginecheck.repair.transfer import Transfer
from enginecheck.writer.drafts import Draft

_SPLITS = {"attention.fused-qkv": "Q, K and V", "ffn.fused-gate-up": "gate and up"}


def _needs(plan: Plan) -> set[str]:
    return {need.code for step in plan.steps for need in needs(step.unit)}


def rewritings(draft: Draft, target: Target, approximate: bool) -> Iterator[Draft]:
    """The model in each layout that the target might admit, the preferred first."""
    plan = draft.examined.plan
    if not draft.context:
        yield draft
    if not (plan and draft.examined.traced.generates):
        return
    if draft.context:
        yield from _moved(draft, plan, layouts.own(draft, plan, (), target, False), False)
    lacking = _needs(plan) - target.features
    for inexact in (False, True)[: 1 + approximate]:
        # Biases can go only if they are zero, so that the rest is also tried without them.
        wishes = (lacking, {code for code in lacking if not code.endswith("bias")}, lacking | {"attention.scale"})
        distinct = dict.fromkeys(map(frozenset, wishes))
        own = chain.from_iterable(layouts.own(draft, plan, codes, target, inexact) for codes in distinct)
        plain = layouts.plain(draft, plan, target, inexact)
        # A plain family has no place for a vision tower or a draft head.
        whole = not any(note.code == "tensor.left-out" for note in draft.examined.findings.notes)
        yield from _moved(draft, plan, chain(plain, own) if whole else chain(own, plain), inexact)


def _moved(draft: Draft, plan: Plan, proposals: Iterator[CandidateLayout], approximate: bool) -> Iterator[Draft]:
    for layout in proposals:
        examined = layout.draft.examine(layout.names)
        faults, _ = examined.waivers.split(examined.findings.refusals)
        if faults or not examined.plan or examined.plan.context != plan.context:
            continue
        weights = Assembly(draft)
        transfer = Transfer(weights, layout.stream, approximate)
        try:
            transfer.plans(plan, examined.plan)
            made = weights.tensors()
        except NoEquivalent:
            continue
        same = examined.traced.family == draft.examined.traced.family
        others = [name for name in draft.tensors if name not in plan.graph.weights and name not in made]
        kept = others if same else [name for name in others if draft.gguf and name.startswith("rope_factors_")]
        tensors = made | {name: draft.tensors[name] for name in kept}
        order = [name for name in draft.tensors if name in tensors]
        found = replace(layout.draft, tensors={name: tensors[name] for name in (*order, *tensors)})
        found = replace(found, rewrites=(*draft.rewrites, *transfer.rewrites))
        if layout.stream != 1:
            found = found.noting("fix.fold", f"divide the norms' epsilon by {layout.stream**2:g}, to match")
        yield _described(draft, plan, found, examined.plan, [name for name in others if name not in kept])


def _tied(plan: Plan) -> bool:
    first, last = plan.steps[0].unit, plan.steps[-1].unit
    return isinstance(first, Embedding) and isinstance(last, Head) and leaf(first.table) is leaf(last.projection.weight)


def _window(draft: Draft) -> int | None:
    """The shortest window that the config has, whether or not the context reaches it."""
    graph = draft.examined.traced.graph
    windows = [node.attrs["mask"].window for node in graph or () if "mask" in node.attrs]
    return min(filter(None, windows), default=None)


def _described(old: Draft, old_plan: Plan, new: Draft, new_plan: Plan, dropped: Collection[str]) -> Draft:
    found, gone = new, _needs(old_plan) - _needs(new_plan)
    for code, parts in _SPLITS.items():
        if code in gone:
            found = found.noting("fix.split", f"split the fused {parts}")
    if _tied(old_plan) and not _tied(new_plan):
        found = found.noting("fix.untie", "store the head apart from the embedding")
    if _window(old) and not _window(new):
        found = found.noting("fix.window", f"drop a window of {_window(old):,}, which the context never reaches")
    if old.context:
        found = found.noting("fix.context", f"record {old.context:,} tokens as the model's limit")
    before, after = old.examined.traced.family, new.examined.traced.family
    if before != after:
        absent = [note.message for note in old.examined.findings.notes if note.code == "tensor.left-out"]
        absent = absent or [f"left out: {counted(len(dropped))} that the logits do not depend on"]
        without = f" ({'; '.join(absent)})" if dropped else ""
        if (refill := old_plan.refill) and not new_plan.refill and refill < (old_plan.context or 0):
            without += f"; generation that passes {refill:,} tokens keeps its cache, where {before} computes it again"
        found = found.noting("fix.family", f"write {before} as {after}{without}")
    wide = [each for each in new.tensors.values() if each.format == "F32" and not each.origin]
    if wide and new.nbytes > old.nbytes and any(each.format != "F32" for each in old.tensors.values()):
        size = in_bytes(sum(each.nbytes for each in wide))
        found = found.noting("fix.widen", f"store {counted(len(wide))} as F32 ({size}), so that nothing is rounded")
    return found
