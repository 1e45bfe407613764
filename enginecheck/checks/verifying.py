"""The three comparisons of `verify`."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from enginecheck.checks.judging import judge
from enginecheck.compare.checkpoints import faults
from enginecheck.compare.dumps import Dump, read_dump
from enginecheck.compare.metrics import divergence, relative_error
from enginecheck.compare.runs import Run, interpreted, on_engine
from enginecheck.compare.sample import TEXT
from enginecheck.compare.tokenizers import Text
from enginecheck.examine.examined import Examined
from enginecheck.examine.headers import examine
from enginecheck.examine.options import ConfigLike, Options, Source
from enginecheck.loader import Progress
from enginecheck.loader.formats.types import FLOATS
from enginecheck.lowering import Plan, load_target
from enginecheck.refusals import Findings, Refused, Report
from enginecheck.refusals.verification import UnitError, Verification
from enginecheck.text.errors import TextError

MAX_KL = 0.01  # for two computations of the same weights: int8 activations stay well below it
# The error in the stream at which a unit counts as divergent: between float32 computations, and where one side rounds.
_EXACT, _ROUNDED = 1e-3, 0.05


def verify(
    source: Source,
    against: Source | None = None,
    logits: Source | None = None,
    text: str | None = None,
    max_kl: float | None = None,
    *,
    tokens: int = 256,
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] = (),
    progress: Progress | None = None,
) -> Verification:
    """Run the engine beside the reference interpreter, on the first `tokens` of `text` or of a built-in one.

    With `against`, the interpreter runs that checkpoint as the reference, and `source` as the one tested. With
    `logits`, it is the reference for a file of ids and logits. `max_kl` is 0.01, or with `against` unlimited.
    Raises Refused if a model cannot be run, and ValueError for a bad file or argument.
    """
    if logits is not None and (against is not None or text is not None):
        raise ValueError("a file of logits has its own ids, and goes with neither a text nor another checkpoint")
    if type(tokens) is not int or tokens < 1 or not (max_kl is None or 0 <= max_kl < math.inf):
        raise ValueError(f"tokens must be above 0 and max_kl at least 0, not {tokens!r} and {max_kl!r}")
    options, findings = Options(context=context, config=config, ignore=ignore, progress=progress), Findings()
    dump = None if logits is None else read_dump(logits)
    tested = examine(source, options)
    reference = tested if against is None else examine(against, replace(options, config=None))
    on_the_engine = against is None and dump is None
    reports = {each: judge(each, load_target("builtin")) for each in dict.fromkeys((tested, reference))}
    plans = [_runnable(each, reports[each], on_the_engine) for each in (tested, reference)]
    vocabulary, room = min(plan.graph.output.size() for plan in plans), min(plan.context or 1 for plan in plans)
    ids = dump.ids if dump else _ids((tested, reference), text, min(tokens, room), vocabulary, findings)
    if len(ids) > room or not 0 <= min(ids) <= max(ids) < vocabulary:
        raise ValueError(f"there may be up to {room:,} ids, each from 0 to {vocabulary - 1}")
    if dump and dump.logits.shape[1] != vocabulary:
        raise ValueError(f"the logits have {dump.logits.shape[1]:,} columns, and the vocabulary {vocabulary:,}")

    want = interpreted(reference, plans[1], ids, progress)
    if dump:
        got, units = Run(str(logits), dump.logits, ()), list(_dumped_layers(dump, plans[1], want))
    else:
        if on_the_engine:
            got = on_engine(tested, plans[0], reports[tested], ids, backend, threads)
        else:
            got = interpreted(tested, plans[0], ids, progress)._replace(name=tested.source)
            want = want._replace(name=reference.source)
        units = list(_units(plans, got, want))
    figures = divergence(want.logits[-len(got.logits) :, :vocabulary], got.logits[:, :vocabulary])
    exact = not dump and all(set(each.model().formats) <= set(FLOATS) for each in (tested, reference))
    ends = [*units, UnitError(None, plans[1].steps[-1].unit.describe(), figures.relative_error)] if units else []
    first = next((each for each in ends if each.error > (_EXACT if exact else _ROUNDED)), None)
    max_kl = MAX_KL if max_kl is None and against is None else max_kl
    sides = tested.source, got.name, want.name, len(got.logits)
    return Verification(*sides, *figures, max_kl, tuple(ends), first, tuple(findings.notes))


def _runnable(examined: Examined, report: Report, on_the_engine: bool) -> Plan:
    """The interpreter needs no unit, but every weight and the whole program."""
    if not examined.plan or faults(examined) or any(on_the_engine or each.kind == "Format" for each in report.refusals):
        raise Refused(report)
    if not examined.traced.generates:
        raise ValueError(f"{examined.source} is a vision model, and verify runs language models")
    return examined.plan


def _ids(sides: Sequence[Examined], text: str | None, count: int, vocabulary: int, findings: Findings) -> list[int]:
    for side in sides:
        if codec := Text.of(side.checkpoint).codec:
            ids = codec.encode_start(TEXT if text is None else text, count)
            if text is not None and not ids:
                raise TextError("the text is empty")
            if text is not None or (ids and max(ids) < vocabulary):
                return ids
    if text is not None:
        raise TextError("there is no usable tokenizer to read the text with")
    findings.note("verify.random-ids", "there is no usable tokenizer, so that the ids are random")
    return [int(each) for each in np.random.default_rng(0).integers(vocabulary, size=count)]


def _units(plans: Sequence[Plan], got: Run, want: Run) -> Iterator[UnitError]:
    """For as long as the two programs have the same steps."""
    for ours, theirs, a, b in zip(plans[0].steps, plans[1].steps, got.stream, want.stream, strict=False):
        if (ours.layer, type(ours.unit), a.shape) != (theirs.layer, type(theirs.unit), b.shape):
            return
        yield UnitError(ours.layer, ours.unit.describe(), relative_error(b, a))


def _dumped_layers(dump: Dump, plan: Plan, want: Run) -> Iterator[UnitError]:
    ends = {step.layer: value for step, value in zip(plan.steps, want.stream, strict=False) if step.layer is not None}
    if dump.layers is not None:
        if dump.layers.shape != (wanted := (len(ends), *want.stream[0].shape)):
            raise ValueError(f"`layers` is {list(dump.layers.shape)}, and must be {list(wanted)}")
        for (layer, value), theirs in zip(ends.items(), dump.layers, strict=True):
            yield UnitError(layer, "the whole layer", relative_error(value, theirs))
