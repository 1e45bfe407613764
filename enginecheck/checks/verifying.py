"""`verify`: run a model, and compare it with the interpreter, another checkpoint, a file of logits or a server."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from enginecheck.checks.judging import judge
from enginecheck.compare.checkpoints import faults
from enginecheck.compare.dumps import Dump, read_dump
from enginecheck.compare.encoder_decoders import both_inputs, both_interpreted, both_on_engine, vocabulary_of
from enginecheck.compare.encoders import image_inputs, on_encoder, text_inputs
from enginecheck.compare.endpoint.checking import verify_server
from enginecheck.compare.endpoint.four_bits import FourBitWeights
from enginecheck.compare.endpoint.server import Server
from enginecheck.compare.metrics import divergence, relative_error
from enginecheck.compare.runs import Run, interpreted, on_engine
from enginecheck.compare.sample import TEXT
from enginecheck.compare.tasks import in_one_role
from enginecheck.compare.tokenizers import Text
from enginecheck.compare.tower_runs import tower_errors
from enginecheck.engine.engine import Engine
from enginecheck.examine.examined import Examined
from enginecheck.examine.headers import examine
from enginecheck.examine.options import ConfigLike, Options, Source
from enginecheck.examine.towers import VISION
from enginecheck.examine.waivers import Waivers
from enginecheck.loader import Progress
from enginecheck.loader.formats.types import FLOATS
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Plan, load_target
from enginecheck.lowering.units.vision import Pool
from enginecheck.program.reference import OPS
from enginecheck.program.task import ANSWER, EMBED, GENERATE
from enginecheck.refusals import Findings, Refused, Report
from enginecheck.refusals.verification import MAX_KL, UnitError, Verification
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError

# A unit diverges at this relative error of the residual stream: with float weights, and in any other case.
_FLOAT_TOLERANCE, _QUANTISED_TOLERANCE = 1e-3, 0.05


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
    endpoint: str | None = None,
    model: str | None = None,
    api_key_env: str | None = None,
    timeout: float = 300.0,
    max_error: float | None = None,
    text_only: bool = False,
    as_family: str | None = None,
    precision: str = "exact",
) -> Verification:
    """Run the engine beside the reference interpreter, on the first `tokens` of `text` or of a built-in one.

    With `against`, the interpreter runs that checkpoint as the reference, and `source` as the one tested. With
    `logits`, it is the reference for a file of ids and logits. `max_kl` is 0.01, or with `against` unlimited.

    A model that does not generate is held to `max_error`, the relative error of its output: by default 0.001, or 0.05
    for quantised weights or a file of logits, and with `against` unlimited. A vision model is run on noise.
    A vision tower is run on a built-in picture too, unless `text_only`.

    With `endpoint`, the base URL of an OpenAI-compatible server, the engine is the reference for the served `model`,
    and `text` is one more prompt. `max_kl` is then by default what rounding this checkpoint to 4 bits explains. The key
    is read from the variable `api_key_env`, or OPENAI_API_KEY, and each request may take `timeout` seconds.

    Raises Refused if a model cannot be run, EndpointError if the server fails, and ValueError for bad input.
    """
    if logits is not None and (against is not None or text is not None):
        raise ValueError("a file of logits has its own ids, and goes with neither a text nor another checkpoint")
    if endpoint is not None and (against is not None or logits is not None):
        raise ValueError("an endpoint goes with neither a file of logits nor another checkpoint")
    if endpoint is None and (model is not None or api_key_env is not None):
        raise ValueError("a served model's name and a key's variable need an endpoint")
    if type(tokens) is not int or tokens < 1 or not (max_kl is None or 0 <= max_kl < math.inf):
        raise ValueError(f"tokens must be above 0 and max_kl at least 0, not {tokens!r} and {max_kl!r}")
    if not (max_error is None or 0 <= max_error < math.inf) or (max_error is not None and endpoint is not None):
        raise ValueError("max_error must be at least 0, and does not go with an endpoint")
    text_only = text_only or endpoint is not None or logits is not None
    options = Options(
        context=context,
        config=config,
        ignore=ignore,
        text_only=text_only,
        as_family=as_family,
        precision=precision,
        progress=progress,
    )
    if endpoint is not None:
        server = Server(endpoint, model, api_key_env, timeout)  # first, so that a wrong URL costs no download
        return _verify_endpoint(server, examine(source, options), options, text, tokens, max_kl, backend, threads)
    dump = None if logits is None else read_dump(logits)
    tested = examine(source, options)
    findings = _first_notes(tested)
    reference = tested if against is None else examine(against, replace(options, config=None))
    if not (dump and dump.logits.shape[1] == tested.traced.vocabulary):
        tested, reference = in_one_role(tested, reference)
    uses_engine = against is None and dump is None
    reports = {each: judge(each, load_target("builtin")) for each in dict.fromkeys((tested, reference))}
    plans = [_runnable_plan(each, reports[each], uses_engine) for each in (tested, reference)]
    if tested.traced.task != reference.traced.task:
        raise ValueError(f"{tested.source} and {reference.source} are for different tasks, and cannot be compared")
    if not tested.traced.generates:
        sides = _Sides(tested, reference, plans, dump, str(logits), uses_engine)
        if tested.parts:
            return _verify_encoder_decoder(sides, text, tokens, max_kl, max_error, backend, threads)
        return _verify_encoder(sides, text, tokens, max_kl, max_error, backend, threads)
    if dump and not dump.ids:
        raise ValueError("for a language model, the file must hold `ids` and `logits`")
    vocabulary, max_ids = min(plan.graph.output.size() for plan in plans), min(plan.context or 1 for plan in plans)
    ids = dump.ids if dump else _input_ids((tested, reference), text, min(tokens, max_ids), vocabulary, findings)
    if len(ids) > max_ids or not 0 <= min(ids) <= max(ids) < vocabulary:
        raise ValueError(f"there may be up to {max_ids:,} ids, each from 0 to {vocabulary - 1}")
    if dump and dump.logits.shape[1] != vocabulary:
        raise ValueError(f"the logits have {dump.logits.shape[1]:,} columns, and the vocabulary {vocabulary:,}")

    want = interpreted(reference, plans[1], ids, progress)
    if dump:
        got, units = Run(str(logits), dump.logits, ()), list(_layer_errors(dump, plans[1], want))
    else:
        if uses_engine:
            got = on_engine(tested, plans[0], reports[tested], ids, backend, threads)
        else:
            got = interpreted(tested, plans[0], ids, progress)._replace(name=tested.source)
            want = want._replace(name=reference.source)
        units = list(_unit_errors(plans, got, want))
    figures = divergence(want.logits[-len(got.logits) :, :vocabulary], got.logits[:, :vocabulary])
    all_floats = not dump and all(set(each.model().formats) <= set(FLOATS) for each in (tested, reference))
    if units:  # the head's error is that of the logits
        units.append(UnitError(None, plans[1].steps[-1].unit.describe(), figures.relative_error))
    tolerance = _FLOAT_TOLERANCE if all_floats else _QUANTISED_TOLERANCE
    first = next((each for each in units if each.error > tolerance), None)
    max_kl = MAX_KL if max_kl is None and against is None else max_kl
    compared = tested.source, got.name, want.name, len(got.logits)
    found = Verification(*compared, *figures, max_kl, tuple(units), first, tuple(findings.notes), max_error=max_error)
    tower = tuple(tower_errors(tested, reference, backend if uses_engine else None, threads))
    unchecked = tuple(f"the {each.name}" for each in tested.towers if not (tower and each.name == VISION))
    limit = tolerance if uses_engine else None if max_kl is None else _QUANTISED_TOLERANCE
    limit = limit if max_error is None else max_error
    return replace(found, tower=tower, max_tower_error=limit if tower else None, unchecked=unchecked)


class _Sides(NamedTuple):
    tested: Examined
    reference: Examined
    plans: Sequence[Plan]
    dump: Dump | None
    file: str
    uses_engine: bool


def _verify_encoder(
    sides: _Sides,
    text: str | None,
    tokens: int,
    max_kl: float | None,
    max_error: float | None,
    backend: str,
    threads: int | None,
) -> Verification:
    tested, reference, plans, dump, file, uses_engine = sides
    task, findings, progress = tested.traced.task or GENERATE, _first_notes(tested), tested.options.progress
    if task.input == "images":
        if text is not None:
            raise ValueError(f"{tested.source} is a vision model, and takes no text")
        inputs = image_inputs(plans[0], dump)
    else:
        vocabulary = min(each.traced.vocabulary or 1 for each in (tested, reference))
        most = min(plan.context or 1 for plan in plans)
        ids = dump.ids if dump else _input_ids((tested, reference), text, min(tokens, most), vocabulary, findings)
        if not 0 < len(ids) <= most or not 0 <= min(ids) <= max(ids) < vocabulary:
            raise ValueError(f"there may be 1 to {most:,} ids, each from 0 to {vocabulary - 1}")
        typed = all(each.checkpoint.container != "gguf" for each in (tested, reference))
        inputs = text_inputs(tested, plans[0], ids, dump, typed)

    want, steps, units = interpreted(reference, plans[1], inputs, progress), plans[1].steps, []
    body = next((at for at, step in enumerate(steps) if isinstance(step.unit, Pool)), len(steps) - 1) - 1
    if dump:
        got, units = Run(file, dump.logits, ()), list(_layer_errors(dump, plans[1], want))
        if task == EMBED and len(dump.logits) > 1:  # hidden states, as transformers gives
            want = want._replace(logits=want.stream[body])
    elif uses_engine:
        got = on_encoder(tested, task, plans[0], inputs, backend, threads)
        units = [
            UnitError(None, "the last hidden state", relative_error(want.stream[body], each)) for each in got.stream
        ]
    else:
        got, want = (
            interpreted(tested, plans[0], inputs, progress)._replace(name=tested.source),
            want._replace(name=reference.source),
        )
        units = list(_unit_errors(plans, got, want))
        if task == EMBED and tested.checkpoint.container != reference.checkpoint.container:  # a GGUF has no normalising
            got, want = (each._replace(logits=OPS["unit_length"](each.logits)) for each in (got, want))
    if got.logits.shape != want.logits.shape:
        raise ValueError(f"{got.name} gives {list(got.logits.shape)} values, and {want.name} {list(want.logits.shape)}")

    # A span's start and end are each a distribution over the tokens.
    outputs = [each.logits.T if task == ANSWER else each.logits for each in (want, got)]
    figures = divergence(*outputs)
    if task.name == "embed" or outputs[0].shape[1] == 1:
        if max_kl is not None:
            raise ValueError(
                "this model's output is no distribution, and has no KL divergence: limit its error instead"
            )
        figures = figures._replace(kl=math.nan, top1=math.nan)
    all_floats = not dump and all(set(each.model().formats) <= {*FLOATS, "I64"} for each in (tested, reference))
    tolerance = _FLOAT_TOLERANCE if all_floats else _QUANTISED_TOLERANCE
    units += [UnitError(None, steps[-1].unit.describe(), figures.relative_error)] * bool(units)
    first = next((each for each in units if each.error > tolerance), None)
    if max_error is None and max_kl is None and (uses_engine or dump):
        max_error = tolerance
    found = tested.source, got.name, want.name, len(outputs[0]), *figures, max_kl, tuple(units), first
    return Verification(*found, tuple(findings.notes), task=task.name, max_error=max_error)


def _verify_encoder_decoder(
    sides: _Sides,
    text: str | None,
    tokens: int,
    max_kl: float | None,
    max_error: float | None,
    backend: str,
    threads: int | None,
) -> Verification:
    tested, reference, plans, dump, file, uses_engine = sides
    findings, count = _first_notes(tested), min(tokens, *(plan.context or 1 for plan in plans))
    vocabulary = min(map(vocabulary_of, (tested, reference)))
    ids = dump.ids if dump else _input_ids((tested, reference), text, count, vocabulary, findings)
    inputs, _ = (both_inputs(each, plan, ids, dump) for each, plan in zip((tested, reference), plans, strict=True))
    (wanted_source, want), units = both_interpreted(reference, plans[1], inputs), []
    if dump:
        got = Run(file, dump.logits, ())
    else:
        if uses_engine:
            source, got = both_on_engine(tested, plans[0], inputs, backend, threads)
        else:
            source, got = both_interpreted(tested, plans[0], inputs)
            got, want = got._replace(name=tested.source), want._replace(name=reference.source)
        if source.logits.shape == wanted_source.logits.shape:
            units.append(UnitError(None, "the encoder's output", relative_error(wanted_source.logits, source.logits)))
        units += _unit_errors(plans, got, want)
    if got.logits.shape != want.logits[-len(got.logits) :].shape:
        raise ValueError(f"{got.name} gives {list(got.logits.shape)} values, and {want.name} {list(want.logits.shape)}")
    figures = divergence(want.logits[-len(got.logits) :], got.logits)
    all_floats = not dump and all(set(each.model().formats) <= set(FLOATS) for each in (tested, reference))
    tolerance = _FLOAT_TOLERANCE if all_floats else _QUANTISED_TOLERANCE
    units += [UnitError(None, plans[1].steps[-1].unit.describe(), figures.relative_error)] * bool(units)
    first = next((each for each in units if each.error > tolerance), None)
    if max_kl is None and (uses_engine or dump):
        if not tested.traced.encodes:
            max_kl = MAX_KL
        elif max_error is None:
            max_error = tolerance
    found = tested.source, got.name, want.name, len(got.logits), *figures, max_kl, tuple(units), first
    task = (tested.traced.task or GENERATE).name
    return Verification(*found, tuple(findings.notes), task=task, max_error=max_error)


def _first_notes(tested: Examined) -> Findings:
    """Of a check's notes, only a claimed family bears on what is compared."""
    return Findings(notes=[each for each in tested.findings.notes if each.code == "claim.family"])


def _verify_endpoint(
    server: Server,
    examined: Examined,
    options: Options,
    text: str | None,
    tokens: int,
    max_kl: float | None,
    backend: str,
    threads: int | None,
) -> Verification:
    report = judge(examined, load_target("builtin"))
    plan, checkpoint = _runnable_plan(examined, report, True), examined.checkpoint
    if not examined.traced.generates:
        what = "is no decoder-only language model" if examined.parts else "does not generate text"
        raise ValueError(f"{examined.source} {what}, and only such a model's endpoint can be checked")
    codec = Codec(checkpoint)
    if text is not None:
        if not text.strip():
            raise TextError("the text is empty")
        count = min(tokens, (plan.context or 1) // 2)
        text = codec.decode(codec.encode_start(text, count), skip_special=True).rstrip("\ufffd")

    def start(weights: Weights) -> Engine:
        with closing(weights):
            return Engine(plan, weights, report, lambda: codec, backend, threads)

    with start(Weights(checkpoint, options.progress)) as engine:
        return verify_server(
            server,
            examined.source,
            plan,
            engine,
            lambda: start(FourBitWeights(checkpoint, plan)),
            lambda: Codec(checkpoint, as_written=True),
            text=text,
            max_kl=max_kl,
            waived=Waivers(options.ignore or ()).patterns,
            progress=options.progress,
        )


def _runnable_plan(examined: Examined, report: Report, uses_engine: bool) -> Plan:
    """Raises Refused unless the model can run. The interpreter also runs what the engine has no unit for."""
    if (
        not examined.plan
        or faults(examined, towers=True)
        or any(uses_engine or each.kind == "Format" for each in report.refusals)
    ):
        raise Refused(report)
    return examined.plan


def _input_ids(
    models: Sequence[Examined], text: str | None, count: int, vocabulary: int, findings: Findings
) -> list[int]:
    """The text in the first usable tokenizer, or else seeded random ids."""
    for model in models:
        if codec := Text.of(model.checkpoint).codec:
            ids = codec.encode_start(TEXT if text is None else text, count)
            if text is not None and not ids:
                raise TextError("the text is empty")
            if text is not None or (ids and max(ids) < vocabulary):
                return ids
    if text is not None:
        raise TextError("there is no usable tokenizer to read the text with")
    findings.note("verify.random-ids", "there is no usable tokenizer, so the ids are random")
    return [int(each) for each in np.random.default_rng(0).integers(vocabulary, size=count)]


def _unit_errors(plans: Sequence[Plan], got: Run, want: Run) -> Iterator[UnitError]:
    """The error of the residual stream after each unit, up to the first unit that the two plans do not share."""
    for ours, theirs, a, b in zip(plans[0].steps, plans[1].steps, got.stream, want.stream, strict=False):
        if (ours.layer, type(ours.unit), a.shape) != (theirs.layer, type(theirs.unit), b.shape):
            return
        yield UnitError(ours.layer, ours.unit.describe(), relative_error(b, a))


def _layer_errors(dump: Dump, plan: Plan, want: Run) -> Iterator[UnitError]:
    """The error of each layer's output in a file of logits, if it has them."""
    streams = zip(plan.steps, want.stream, strict=False)
    outputs = {step.layer: value for step, value in streams if step.layer is not None}  # of each layer's last unit
    if dump.layers is not None:
        if dump.layers.shape != (wanted := (len(outputs), *want.stream[0].shape)):
            raise ValueError(f"`layers` is {list(dump.layers.shape)}, and must be {list(wanted)}")
        for (layer, value), theirs in zip(outputs.items(), dump.layers, strict=True):
            yield UnitError(layer, "the whole layer", relative_error(value, theirs))
