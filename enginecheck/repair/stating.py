"""Adds the keys that a target needs and a config lacks, since transformers ignores them or has a default."""

from collections.abc import Iterator
from typing import Any

from enginecheck.checks.judging import judge
from enginecheck.families.registry import text_family
from enginecheck.lowering import Plan, Target
from enginecheck.lowering.units.attention import SelfAttention
from enginecheck.lowering.units.ffn import Experts
from enginecheck.repair import rope
from enginecheck.runtimes.llamacpp.converters import CONVERTERS
from enginecheck.writer.drafts import Draft


def stated(draft: Draft, target: Target) -> Draft:
    """With each absent key that mends a refusal. A value is taken only if the program stays the very same."""
    if draft.gguf or not draft.examined.traced.generates:
        return draft
    while (plan := draft.examined.plan) and (found := _with_one_more(draft, plan, target)):
        draft = found
    return draft


def _with_one_more(draft: Draft, plan: Plan, target: Target) -> Draft | None:
    before = set(judge(draft.examined, target).refusals)
    # No key can mend a feature that the target does not list.
    named = {each.key for each in before if each.kind == "Program"}
    for path, value in _proposals(draft, plan, sorted(filter(None, named))) if named else ():
        key, inner = path.removeprefix(draft.prefix), path.startswith(draft.prefix)
        if value in (None, []) or (draft.settings if inner else draft.config).get(key) not in (None, []):
            continue
        found = draft.edited({key: value}) if inner else draft.with_keys({key: value})
        if not _same(draft, found):
            continue
        after = set(judge(found.examined, target).refusals)
        # A converter stops at the first key that it lacks, so that mending that one may show others.
        if after < before or any(each.key == path for each in before - after):
            return found.noting("fix.key", f"state {path} = {value!r}, which {target.name} needs")
    return None


def _same(old: Draft, new: Draft) -> bool:
    ours, theirs = old.examined, new.examined
    if not (ours.plan and theirs.plan and ours.plan.context == theirs.plan.context):
        return False
    grown = {*theirs.findings.refusals, *theirs.findings.warnings} - {*ours.findings.refusals, *ours.findings.warnings}
    return not grown and str(ours.traced.graph) == str(theirs.traced.graph)


def _proposals(draft: Draft, plan: Plan, named: list[str]) -> Iterator[tuple[str, Any]]:
    """Keys by their paths, with what the program shows of them, and else with the family's default."""
    for key, value in _facts(plan, draft.examined.traced.limit):
        yield draft.prefix + key, value
    defaults = text_family(str(draft.examined.traced.family)).defaults
    for path in named:
        yield path, defaults.get(path.removeprefix(draft.prefix))
    if "architectures" in named:
        endings = "ForConditionalGeneration" if draft.prefix else ("ForCausalLM", "LMHeadModel")
        start = str(draft.config.get("model_type"))[:3]
        classes = [name for name in CONVERTERS if name.lower().startswith(start) and name.endswith(endings)]
        yield from (("architectures", [name]) for name in classes)


def _facts(plan: Plan, limit: int | None) -> Iterator[tuple[str, Any]]:
    yield "n_ctx", limit
    routings = [node.attrs["routing"] for node in plan.graph if "routing" in node.attrs]
    if routings:
        yield "scoring_func", routings[0].scoring
    sparse = (step.layer for step in plan.steps if any(isinstance(part, Experts) for part in step.unit.parts()))
    yield "first_k_dense_replace", next(sparse, None)
    if attention := next((unit for unit in plan.units if isinstance(unit, SelfAttention)), None):
        yield "head_dim", attention.q.size
        yield "num_key_value_heads", getattr(attention.k, "count", None)
    for rotation in rope.rotations(plan)[:1]:
        yield "rotary_pct", rotation.rope.dims / rotation.size
