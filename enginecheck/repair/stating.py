"""Adds the keys that a target needs and a config lacks, since transformers ignores them or has a default."""

from enginecheck.checks.judging import judge
from enginecheck.examine.rope_keys import with_both_spellings
from enginecheck.lowering import Target
from enginecheck.runtimes.implied import implied_values, same_model
from enginecheck.runtimes.runtime import runtime_for
from enginecheck.writer.drafts import Draft


def both_spellings(draft: Draft) -> Draft:
    """With rope in the spellings of transformers 4 and 5, where that leaves the program as it is."""
    if not (after := with_both_spellings(draft.examined)):
        return draft
    draft = draft.with_keys(after.checkpoint.config or {})
    return draft.noting("fix.rope", "write the rope settings in the spellings of transformers 4 and 5")


def stated(draft: Draft, target: Target) -> Draft:
    """With each absent key that mends a refusal. A value is taken only if the program stays the very same."""
    if draft.gguf or not draft.examined.traced.generates:
        return draft
    while draft.examined.plan and (found := _with_one_more(draft, target)):
        draft = found
    return draft


def _with_one_more(draft: Draft, target: Target) -> Draft | None:
    before = set(judge(draft.examined, target).refusals)
    # No key can mend a feature that the target does not list.
    named = {each.key for each in before if each.kind == "Program"}
    classes = runtime_for(draft.examined, target).classes
    for path, value in implied_values(draft.examined, sorted(filter(None, named)), classes) if named else ():
        key, inner = path.removeprefix(draft.prefix), path.startswith(draft.prefix)
        if value in (None, []) or (draft.settings if inner else draft.config).get(key) not in (None, []):
            continue
        found = draft.edited({key: value}) if inner else draft.with_keys({key: value})
        if not same_model(draft.examined, found.examined):
            continue
        after = set(judge(found.examined, target).refusals)
        # A converter stops at the first key that it lacks, so that mending that one may show others.
        if after < before or any(each.key == path for each in before - after):
            return found.noting("fix.key", f"state {path} = {value!r}, which {target.name} needs")
    return None
