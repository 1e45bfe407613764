"""`diff`: whether two checkpoints, in any container and quantisation, are the same function of their weights."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from functools import partial

from enginecheck.checks.compare.programs import Compared, Side, compare_programs
from enginecheck.checks.compare.text import Text, compare_text
from enginecheck.checks.verdict import Examined, Source, examine
from enginecheck.checks.waivers import Waivers
from enginecheck.loader import Progress
from enginecheck.loader.formats.small import read_small
from enginecheck.loader.formats.types import DECODABLE
from enginecheck.lowering.admission import needs
from enginecheck.lowering.plan import draft
from enginecheck.refusals import CheckpointError, Findings, Refusal
from enginecheck.refusals.comparison import Diff, Difference, TensorError

NOT_DEEP = "weight values (--deep)"

_MOST_LISTED = 10
_LOCAL = ("attention.sliding-window", "attention.chunked", "short-conv.unit")


def diff(
    a: Source,
    b: Source,
    deep: bool = False,
    *,
    context: int | None = None,
    ignore: Iterable[str] = (),
    progress: Progress | None = None,
) -> Diff:
    """Compare programs, vocabularies, special tokens, stop sets and chat templates; with `deep`, the weights too.

    The programs are compared on up to `context` tokens, by default the longer of the two models' own. Raises
    CheckpointError for what is no readable checkpoint.
    """
    ignore = Waivers(ignore).patterns
    first, second = (examine(each, context, ignore=ignore, progress=progress) for each in (a, b))
    return compare(first, second, context, deep, progress)


def side(examined: Examined, context: int) -> Side | None:
    """A checkpoint's program for comparison, or None if it has none."""
    traced, checkpoint = examined.traced, examined.checkpoint
    if not traced.graph or not (plan := draft(traced.graph, context)[0]).steps:
        return None
    equal_copy = bool(traced.tied_copy) and not any(
        each.code.startswith("config.tied-head") for each in (*examined.findings.warnings, *examined.findings.notes)
    )
    return Side(plan, checkpoint.container == "gguf", traced.given, partial(_small, examined), equal_copy)


def _small(examined: Examined, name: str) -> list[float]:
    try:
        return read_small(examined.checkpoint, name)
    except ValueError as error:
        raise CheckpointError(str(error)) from None


def faults(examined: Examined) -> list[Refusal]:
    """What keeps a checkpoint from being one whole model, whatever the target."""
    return list(examined.waivers.split(dict.fromkeys(examined.findings.refusals))[0])


def compare(
    a: Examined, b: Examined, context: int | None = None, deep: bool = False, progress: Progress | None = None
) -> Diff:
    """`diff` on sources that have been examined."""
    findings, limits = Findings(), (a.traced.limit or 1, b.traced.limit or 1)
    # A program that is not wholly understood cannot be called the same as any other. A format changes no program.
    broken = [(each, fault) for each in (a, b) for fault in faults(each) if deep or fault.kind != "Format"]
    differences = [_fault(fault, each is a) for each, fault in broken[:_MOST_LISTED]]
    sides = [side(each, context or max(limits)) for each in (a, b)]
    compared = Compared()
    if sides[0] and sides[1] and not any(fault.kind == "Shape" and "rope" in str(fault.key) for _, fault in broken):
        compared = compare_programs(sides[0], sides[1])
        if sides[0].gguf != sides[1].gguf:
            differences += _unmasked(sides[0])
        if limits[0] != limits[1]:
            findings.note("diff.context", f"the models' own contexts are {limits[0]:,} and {limits[1]:,}")
    for near in compared.near:
        findings.note("diff.near", f"{near}; that is within llama.cpp's own rounding", next(iter(near.keys), None))
    texts = Text.of(a.checkpoint), Text.of(b.checkpoint)
    differences += compared.differences + compare_text(*texts, findings)
    unchecked = [] if all(each.codec for each in texts) else ["text (that takes a usable tokenizer on each side)"]
    errors: list[TensorError] = []
    if deep and not broken:
        errors = _weigh(a, b, compared, progress)
        differences += _beyond_rounding(errors)
    else:
        unchecked.append("weight values" if deep else NOT_DEEP)
    return Diff(a.source, b.source, tuple(differences), tuple(findings.notes), tuple(errors), tuple(unchecked))


def _unmasked(one: Side) -> list[Difference]:
    """Without the causal mask, the two references disagree on what a window, a chunk or a convolution sees."""
    codes = {need.code for step in one.plan.steps for need in needs(step.unit)}
    if "attention.bidirectional" not in codes or codes.isdisjoint(_LOCAL):
        return []
    a, b = ("as in llama.cpp", "as in transformers")[:: 1 if one.gguf else -1]
    return [Difference("diff.attention", "local mixing that is not causal", a, b, keys=("is_causal",))]


def _fault(refusal: Refusal, first: bool) -> Difference:
    a, b = (str(refusal), "no such fault")[:: 1 if first else -1]
    return Difference("diff.fault", "a fault in the checkpoint", a, b, keys=(refusal.key,) if refusal.key else ())


def _weigh(a: Examined, b: Examined, compared: Compared, progress: Progress | None) -> list[TensorError]:
    from enginecheck.checks.compare.weights import Reader, compare_weights
    from enginecheck.engine.views import Views
    from enginecheck.loader.weights import Weights

    for each in (a, b):
        for name in each.traced.graph.weights if each.traced.graph else ():
            if (format := each.traced.tensors[name].format) not in DECODABLE:
                raise CheckpointError(f"{each.source}: {name} is stored as {format}, whose values cannot be read")
    with closing(Weights(a.checkpoint, progress)) as first, closing(Weights(b.checkpoint, progress)) as second:
        readers = Reader(Views(first), a.traced.tensors), Reader(Views(second), b.traced.tensors)
        return compare_weights(compared.weights, *readers, progress)


def _beyond_rounding(errors: list[TensorError]) -> list[Difference]:
    beyond = [each for each in errors if each.error is None or each.error > each.allowed]
    found = [
        Difference(
            "diff.weights",
            f"values of {each.a}",
            f"rounding explains an error of {each.allowed:.2g}",
            "values that are not finite" if each.error is None else f"an error of {each.error:.2g}",
            keys=tuple(dict.fromkeys((each.a, each.b))),
        )
        for each in beyond[:_MOST_LISTED]
    ]
    if beyond[_MOST_LISTED:]:
        found[-1] = replace(found[-1], what=f"{found[-1].what} and {len(beyond) - _MOST_LISTED:,} more tensors")
    return found
