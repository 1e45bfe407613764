"""Two examined checkpoints side by side: every difference in their programs, text and weights."""

from collections.abc import Sequence
from functools import partial

from enginecheck.compare import outside
from enginecheck.compare.modelfiles import compare_modelfiles
from enginecheck.compare.parts import compare_parts, compare_towers, tower_pairs
from enginecheck.compare.programs import Compared, Side, compare_programs
from enginecheck.compare.tasks import compare_tasks, in_one_role
from enginecheck.compare.tokenizers import Text, compare_text
from enginecheck.examine.examined import Examined
from enginecheck.examine.towers import VISION
from enginecheck.loader import Progress
from enginecheck.loader.formats.small import read_small
from enginecheck.lowering import Plan
from enginecheck.lowering.admission import needs
from enginecheck.lowering.plan import find_units
from enginecheck.refusals import CheckpointError, Findings, Refusal
from enginecheck.refusals.comparison import Diff, Difference
from enginecheck.refusals.words import listed

NOT_DEEP = "weight values (--deep)"

_MOST_LISTED = 10
_NOT_TRACED = "something that enginecheck cannot compare"
_LOCAL = ("attention.sliding-window", "attention.chunked", "short-conv.unit")


def side(examined: Examined, context: int) -> Side | None:
    """A checkpoint's program for comparison, or None if it has none."""
    traced, checkpoint = examined.traced, examined.checkpoint
    if not traced.graph or not (plan := find_units(traced.graph, context, traced.encodes)[0]).steps:
        return None
    equal_copy = bool(traced.tied_copy) and not any(
        each.code.startswith("config.tied-head") for each in (*examined.findings.warnings, *examined.findings.notes)
    )
    return Side(plan, checkpoint.container == "gguf", traced.given, partial(_small, examined), equal_copy)


def _small(examined: Examined, name: str) -> list[float]:
    try:
        return read_small(examined.checkpoint, name)
    except ValueError as error:
        raise CheckpointError(str(error), code="source.damaged") from None


def faults(examined: Examined, towers: bool = False) -> list[Refusal]:
    """What keeps a checkpoint from being one whole model, whatever the target."""
    more = [each for tower in examined.towers if towers for each in tower.examined().findings.refusals]
    return list(examined.waivers.split(dict.fromkeys((*examined.findings.refusals, *more)))[0])


def compare(
    a: Examined,
    b: Examined,
    context: int | None = None,
    deep: bool = False,
    progress: Progress | None = None,
    towers: bool = True,
) -> Diff:
    """`diff` on sources that have been examined, with or without their `towers`."""
    a, b = in_one_role(a, b)
    findings, limits = Findings(), (a.traced.limit or 1, b.traced.limit or 1)
    # A program that is not wholly understood cannot be called the same as any other. A format changes no program.
    own = [[fault for fault in faults(each, towers) if deep or fault.kind != "Format"] for each in (a, b)]
    broken = [_fault(fault, True, own[1]) for fault in own[0]]
    broken += [_fault(fault, False, own[0]) for fault in own[1] if fault not in own[0]]
    sides = [side(each, context or max(limits)) for each in (a, b)]
    compared, differences, unchecked = Compared(), [], []
    if (
        sides[0]
        and sides[1]
        and not any(fault.kind == "Shape" and "rope" in str(fault.key) for fault in own[0] + own[1])
    ):
        compared = compare_programs(sides[0], sides[1])
        differences += compare_tasks(a, b, compared, findings)
        if sides[0].gguf != sides[1].gguf:
            differences += [] if a.traced.encodes else _unmasked(sides[0])
        elif not any(each.code == "diff.rope" and each.certain for each in compared.differences):
            differences += _refills(sides[0].plan, sides[1].plan)
        if limits[0] != limits[1]:
            findings.note("diff.context", f"the models' own contexts are {limits[0]:,} and {limits[1]:,}")
    else:
        unchecked.append("the programs")
    pairs = list(tower_pairs(a, b)) if towers else []
    differences += compare_parts(a.parts, b.parts)
    differences += (each for pair in pairs for each in compare_towers(*pair))
    for near in compared.near:
        findings.note("diff.near", f"{near}; that is within llama.cpp's own rounding", next(iter(near.keys), None))
    texts = Text.of(a.checkpoint), Text.of(b.checkpoint)
    of_text = compare_text(*texts, findings, generate=not (a.traced.encodes and b.traced.encodes))
    unchecked += [] if all(each.codec for each in texts) else ["text (that takes a usable tokenizer on each side)"]
    of_ollama, rest = compare_modelfiles(a.checkpoint, b.checkpoint)
    unchecked += rest if broken else rest + _parts_left_out(a, b, deep, findings, bool(pairs))

    unknown = bool(broken) and not any(each.certain for each in broken)
    by_name = unknown and a.checkpoint.container == b.checkpoint.container
    if unknown:
        why = "diff cannot tell whether they are the same model while that stands"
        findings.note("diff.cannot-tell", f"{why}; {_configs(a, b)}" if by_name else why)
    programs, of_weights, errors = compared.differences, [], []
    if deep and (by_name or not broken):
        from enginecheck.compare.deep import weigh, weigh_by_name

        weighed = weigh_by_name(a, b, findings, progress) if broken else weigh(a, b, compared, findings, progress)
        programs, of_weights, errors = programs if broken else weighed.programs, weighed.differences, weighed.errors
        unchecked += weighed.unchecked
    else:
        unchecked.append("weight values" if deep else NOT_DEEP)
    found = (*broken[:_MOST_LISTED], *differences, *programs, *of_text, *of_ollama, *of_weights)
    if found and not deep and not broken and not any(each.certain for each in found):
        message = "the headers cannot tell whether the weights make up for this, as they do after `fix`; --deep can"
        findings.note("diff.cannot-tell", message)
    return Diff(a.source, b.source, found, tuple(findings.notes), tuple(errors), tuple(unchecked))


def _unmasked(one: Side) -> list[Difference]:
    """Without the causal mask, the two references disagree on what a window, a chunk or a convolution sees."""
    codes = {need.code for step in one.plan.steps for need in needs(step.unit)}
    if "attention.bidirectional" not in codes or codes.isdisjoint(_LOCAL):
        return []
    a, b = ("as in llama.cpp", "as in transformers")[:: 1 if one.gguf else -1]
    return [Difference("diff.attention", "local mixing that is not causal", a, b, keys=("is_causal",))]


def _refills(a: Plan, b: Plan) -> list[Difference]:
    """One pass is the same, but only some families' `generate` drops the cache where LongRoPE changes its factors."""
    lengths = [plan.refill if plan.refill and plan.refill < (plan.context or 1) else None for plan in (a, b)]
    first, second = (f"recomputed beyond {length:,} tokens" if length else "kept" for length in lengths)
    return [Difference("diff.rope", "the cache under LongRoPE", first, second, keys=("model_type",))] * (
        first != second
    )


def _fault(refusal: Refusal, first: bool, others: list[Refusal]) -> Difference:
    """It proves a difference only if this checkpoint lacks data and the other does not."""
    what, noun = ("a fault in the checkpoint", "fault") if refusal.cause == "checkpoint" else (_NOT_TRACED, "obstacle")
    other = f"the same {noun}" if refusal in others else f"no such {noun}"
    a, b = (str(refusal), other)[:: 1 if first else -1]
    keys, certain = (refusal.key,) if refusal.key else (), refusal.kind in ("MissingTensor", "Shape") and not others
    return Difference("diff.fault", what, a, b, keys=keys, certain=certain)


def _configs(a: Examined, b: Examined) -> str:
    """What can be said of two configs without knowing what their keys mean."""
    first, second = (each.checkpoint.config or {} for each in (a, b))
    keys = [key for key in {**first, **second} if _plain(first.get(key)) != _plain(second.get(key))]
    return f"the configs differ in {listed(keys, 5)}" if keys else "the configs are equal"


def _plain(value: object) -> object:
    """A GGUF's lazy array as a list, so that it can be compared."""
    return list(value) if isinstance(value, Sequence) and not isinstance(value, str) else value


def _parts_left_out(a: Examined, b: Examined, deep: bool, findings: Findings, towers: bool) -> list[str]:
    """What is not checked of the tensors outside the main streams, the other parts and, if compared, the `towers`."""
    found = outside.without_buffers(a, b, outside.pair_up(a, b))
    inside = [
        {
            *each.traced.weights,
            *(name for tower in each.towers if towers and tower.name == VISION for name in tower.members),
        }
        for each in (a, b)
    ]
    first, second = ([name for name in only if name not in own] for only, own in zip(found.only, inside, strict=True))
    found = outside.Outside([pair for pair in found.pairs if pair[0] not in inside[0]], (first, second))
    names = [*(first for first, _ in found.pairs), *found.only[0], *found.only[1]]
    if a.checkpoint.container != b.checkpoint.container:
        return [f"{listed(names, 1)}, outside the programs (the containers name them differently)"] * bool(names)
    if not deep and (lone := outside.lacking(found)):
        for name, own, words in zip((a.source, b.source), found.only, (lone.a, lone.b), strict=True):
            if own:
                findings.note("diff.outside", f"outside the programs, only {name} has {words}", own[0])
    if not deep:
        return [f"{listed(names, 1)}, outside the programs (--deep)"] * bool(names)
    return ["the config of the parts outside the programs"] if found.pairs else []
