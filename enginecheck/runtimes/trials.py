"""Remedies for what an engine reads differently: both spellings of rope, a shorter context, or one more key.

Each is tried before it is offered: the comparison is made again, and the refusal must be gone.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from enginecheck.examine.editing import edited, place
from enginecheck.examine.examined import Examined, examine_checkpoint
from enginecheck.examine.rope_keys import with_both_spellings
from enginecheck.refusals import Findings, Refusal
from enginecheck.runtimes.comparing import compare_reading
from enginecheck.runtimes.implied import implied_values, other_names, same_model
from enginecheck.runtimes.runtime import OTHER_ENGINE, Runtime, runtime_for

_SHORTER = f"Keep the engine's context to `N` tokens or fewer, and check with `--context N`. {OTHER_ENGINE}"
_ADD = "Set `KEY` to `VALUE` in config.json. `enginecheck fix SOURCE -t TARGET -o OUT` writes a copy that has it."
_ROPE = "`enginecheck fix SOURCE -t TARGET -o OUT` writes a copy with rope in both spellings, which mends this."
_SET = "Set `KEY` to `VALUE` in config.json, which changes nothing in transformers."
_REMOVE = "Remove `KEY` from config.json, which changes nothing in transformers."

CodeAndKey = tuple[str, str | None]


def compare_with_remedies(runtime: Runtime) -> Findings:
    """The comparison's findings. A refusal keeps the runtime's own remedy where no trial succeeds."""
    examined = runtime.examined
    found, thresholds = compare_reading(runtime)
    if not (found.refusals and examined.plan):
        return found
    context, before = examined.plan.context or 1, set(map(_code_and_key, found.refusals))

    @cache
    def left_at(length: int) -> set[CodeAndKey]:
        return _left(runtime, examine_checkpoint(examined.checkpoint, replace(examined.options, context=length)))

    @cache
    def left_respelled() -> set[CodeAndKey]:
        trial = with_both_spellings(examined)
        return _left(runtime, trial) if trial else before

    def remedied(refusal: Refusal) -> Refusal:
        if _is_about_rope(refusal.key) and not any(_is_about_rope(key) for _, key in left_respelled()):
            return replace(refusal, advice=_ROPE)
        for length in sorted(thresholds.get(refusal, ()), reverse=True):
            if length < context and left_at(length) <= before - {_code_and_key(refusal)}:
                return replace(refusal, advice=_SHORTER).with_placeholders(N=length)
        # Once the engine gets past a failure, more may show. A drift is gone only if no failure hides it.
        allowed = before if refusal in thresholds else None
        editable = examined.traced.generates and examined.checkpoint.container != "gguf"
        return _with_edit(runtime, refusal, allowed) if editable else refusal

    return replace(found, refusals=list(map(remedied, found.refusals)))


def _is_about_rope(key: str | None) -> bool:
    return "rope" in (key or "") or "rotary" in (key or "")


def _code_and_key(refusal: Refusal) -> CodeAndKey:
    return refusal.code, refusal.key


def _left(runtime: Runtime, trial: Examined) -> set[CodeAndKey]:
    return set(map(_code_and_key, compare_reading(runtime_for(trial, runtime.target)).findings.refusals))


def _with_edit(runtime: Runtime, refusal: Refusal, allowed: set[CodeAndKey] | None) -> Refusal:
    """`allowed` are the refusals that may be left after the edit, or None for any of another key."""
    examined, path = runtime.examined, refusal.key or ""
    for changed, value in _edits(runtime, path):
        trial = edited(examined, {}, [changed]) if value is None else edited(examined, {changed: value})
        if not same_model(examined, trial):
            continue
        left = _left(runtime, trial)
        if all(each != path for _, each in left) and (allowed is None or left <= allowed):
            advice = _ADD if _is_absent(examined, changed) else _REMOVE if value is None else _SET
            advice = advice.replace("`KEY`", "`KEY`" if changed == path else f"`{changed}`")
            return replace(refusal, advice=advice).with_placeholders(VALUE=json.dumps(value))
    return refusal


def _edits(runtime: Runtime, path: str) -> Iterator[tuple[str, Any]]:
    """Keys to set for a refusal of `path`, with None for one to remove."""
    examined = runtime.examined
    table, key = place(examined, path)
    if not key or "." in key:
        return
    yield from (each for each in other_names(examined, [path]) if each[0] != path and _is_absent(examined, each[0]))
    absent = _is_absent(examined, path)
    if absent or path not in (*examined.traced.given, "architectures"):  # or another value would be another model
        for each, value in implied_values(examined, [path], runtime.classes):
            if each == path and value not in (None, [], table.get(key)):
                yield path, value
        if not absent:
            yield path, None


def _is_absent(examined: Examined, path: str) -> bool:
    table, key = place(examined, path)
    return table.get(key) in (None, [])
