"""`fix`: plan the rewrites, write them to a temporary name, check and verify what was written, and only then rename."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from enginecheck.checks.judging import judge
from enginecheck.examine.headers import examine
from enginecheck.examine.lora import read_adapter
from enginecheck.examine.options import ConfigLike, Options, Source
from enginecheck.loader import Progress
from enginecheck.loader.weights import Weights
from enginecheck.lowering import Target, load_target
from enginecheck.lowering.target import TargetLike
from enginecheck.refusals import Notice, Program, Report
from enginecheck.refusals.addresses import without_secrets
from enginecheck.repair import companions, measuring
from enginecheck.repair.casting import Caster
from enginecheck.repair.distill import FORMATS, DistillError, DistillSettings
from enginecheck.repair.planning import as_draft, planned
from enginecheck.repair.result import IDENTICAL, Fixed, NotFixed
from enginecheck.repair.training import Curve, DistillJob
from enginecheck.writer import linking, outputs, staging, writers
from enginecheck.writer.drafts import Draft
from enginecheck.writer.records import FixError

TOLERANCE = 1e-4  # for exact rewrites, as ‖got − want‖ / ‖want‖


def fix(
    source: Source,
    output: Source | None = None,
    target: TargetLike = "builtin",
    *,
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] = (),
    adapter: Source | None = None,
    quantize: str | None = None,
    approximate: bool = False,
    text: Source | None = None,
    max_kl: float | None = None,
    distill: Source | None = None,
    steps: int | None = None,
    seconds: float = DistillSettings.seconds,
    force: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
    curve: Curve | None = None,
) -> Fixed:
    """Write a checkpoint that `target` admits, and say what that cost. The source is never changed.

    Raises NotFixed, which is a Refused, for what cannot be mended or lies past `max_kl`; FixError for options that do
    not fit and for an output that cannot be written; and CheckpointError and TargetError as `check` does.
    """
    quantize, told = quantize and quantize.upper(), progress or (lambda *_: None)
    _check_options(output, dry_run, quantize, approximate, max_kl, distill, steps)
    allowed, place = load_target(target), Path()
    examined = examine(
        source, Options(context=context, config=config, ignore=ignore, adapter=adapter, progress=progress)
    )
    gguf = examined.checkpoint.container == "gguf"
    name = None if output is None else outputs.output_name(os.fspath(output), examined.checkpoint)
    if quantize and not gguf:
        raise FixError("--quantize takes a GGUF file; convert the checkpoint with llama.cpp's converter first")
    lora = None if adapter is None else read_adapter(examined, adapter, progress)
    checkpoints = [examined.checkpoint, *([lora.checkpoint] if lora else [])]
    with ExitStack() as stack:
        try:
            if name:
                # A shipped target's name may also be that of a folder.
                listed = target if isinstance(target, str | os.PathLike) and os.path.isfile(target) else None
                read = outputs.inputs((source, adapter, config, text, distill, listed), checkpoints)
                place = outputs.check_output(name, not gguf, read, force or dry_run, distill is not None)
            weights = [stack.enter_context(closing(Weights(each, progress))) for each in checkpoints]
            draft = as_draft(examined, weights[0], context)
            plan = planned(draft, allowed, (lora, weights[1]) if lora else None, quantize, approximate, told)
            found = plan.output
            if plan.refusals:
                flags = {
                    "--context": context,
                    "--adapter": adapter,
                    "--quantize": quantize,
                    "--approximate": approximate,
                }
                tried = partial(_was_tried, {flag for flag, value in flags.items() if value})
                refusals = tuple(each.without_advice(tried) for each in plan.refusals)
                report = replace(judge(examined, allowed), refusals=refusals)
                raise NotFixed(Fixed(examined.source, name, report))
            inexact = not all(rewrite.exact for rewrite in found.rewrites)
            job = None
            if distill is not None and inexact:
                job = DistillJob(plan.original, found, _read(distill), DistillSettings(steps=steps, seconds=seconds))
                found = found.noting("fix.distill", "train the result against the original", exact=False)
            if text is not None:
                sample = measuring.held_out(plan.original, _read(text), Path(text).name)
            else:
                sample = job.sample if job else (measuring.held_out if inexact else measuring.random_ids)(plan.original)
            copied = {} if gguf else companions.copied_files(found, lora.checkpoint if lora else None)
            files = companions.readable_by_4(copied) if allowed.runtime == "transformers" else copied
            if files != copied:
                found = found.noting("fix.tokenizer-config", "respell tokenizer_config.json for transformers 4")
            report = replace(judge(found.examined, allowed), source=name or examined.source)
            result = Fixed(examined.source, name, report, found.rewrites, draft.nbytes, found.nbytes)
            unchanged = linking.unchanged_files(found)
            names = (*writers.WRITTEN, *files, *unchanged)
            if dry_run:
                if name and force:
                    outputs.check_folder(place, names)
                return result
            with staging.staged(place, force, names) as path:
                if job:
                    unrounded, formats, state = plan.unrounded or found, plan.formats or {}, outputs.state_of(place)
                    found, done = job.run(unrounded, found, formats, state, told, curve or (lambda *_: None))
                    found, _ = Caster(allowed, told).cast(found, formats)  # trained floats are F32
                    result = replace(result, distillation=done, output_bytes=found.nbytes)
                linked = bool(unchanged) and not job and linking.link_weights(path, found, unchanged, told)
                if gguf:
                    writers.write_gguf(path, found, told)
                elif linked:
                    writers.write_side_files(path, found.config, files)
                else:
                    writers.write_folder(path, found.config, companions.stored_tensors(found), files, told)
                same_weights = linked and not lora and text is None
                result = _verified(result, path, plan.original, allowed, sample, max_kl, told, same_weights)
        except DistillError as error:
            raise FixError(str(error)) from None
        except OSError as error:
            raise FixError(f"cannot write {name}: {error.strerror or error}") from None
    if result.distillation and not result.distillation.timed_out:
        with suppress(OSError):
            outputs.state_of(place).unlink()
    return replace(result, written=True)


def _was_tried(flags: set[str], sentence: str) -> bool:
    """Whether a sentence of a remedy proposes `fix` with no flag but those that this run had."""
    return "`enginecheck fix" in sentence and flags.issuperset(re.findall("--[a-z-]+", sentence))


def _check_options(
    output: Source | None,
    dry_run: bool,
    quantize: str | None,
    approximate: bool,
    max_kl: float | None,
    distill: Source | None,
    steps: int | None,
) -> None:
    if output is None:
        if not dry_run:
            raise FixError("say where to write with -o OUT, or give --dry-run")
    elif not os.fspath(output) or "\0" in os.fspath(output) or not Path(os.path.realpath(output)).name:
        raise FixError(f"{os.fspath(output)!r} is no name for an output")
    if quantize is not None and quantize not in FORMATS:
        raise FixError(f"--quantize must be one of {', '.join(FORMATS)}, not {quantize!r}")
    if max_kl is not None and not 0 <= max_kl <= math.inf:
        raise FixError(f"--max-kl must be a number from 0, not {max_kl!r}")
    if distill is not None and not (quantize or approximate):
        raise FixError("--distill wins back what --quantize or --approximate loses; exact rewrites lose nothing")
    if steps is not None and distill is None:
        raise FixError("--steps are steps of training, which needs a text: give --distill FILE")


def _read(path: Source) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise FixError(f"cannot read {without_secrets(path)}: {error.strerror}") from None
    except UnicodeError:
        raise FixError(f"{os.fspath(path)} is not text in UTF-8") from None


def _verified(
    result: Fixed,
    path: Path,
    original: Draft,
    target: Target,
    sample: measuring.Sample,
    max_kl: float | None,
    progress: Progress,
    same_weights: bool,
) -> Fixed:
    """The result with the verdict and the measurement of the files as they lie on disk.

    The same program over the source's own weight files is the same function, and is not run.
    """
    examined = examine(path, Options(ignore=original.source.waivers.patterns))
    report: Report = replace(judge(examined, target), source=result.report.source)
    if report.model and report.model.name == path.name:  # which is only the temporary name
        report = replace(report, model=replace(report.model, name=Path(report.source).name.removesuffix(".gguf")))
    if not report.admitted:
        raise NotFixed(replace(result, report=report))
    with closing(Weights(examined.checkpoint)) as weights:
        written = as_draft(examined, weights)
        ours, theirs = original.examined.plan, examined.plan
        same = same_weights and ours and theirs and str(ours.graph) == str(theirs.graph)
        measured = IDENTICAL if same else measuring.measure(original, written, sample, progress)
    codes = {rewrite.code for rewrite in result.rewrites}
    if "fix.family" in codes and "fix.adapter" not in codes and not companions.tokenize_alike(original, written):
        warning = Notice("fix.tokenizer", "under the new model type, transformers cuts text into other tokens")
        report = replace(report, warnings=(*report.warnings, warning))
    result = replace(result, report=report, measured=measured)
    if not measured.relative_error <= (TOLERANCE if result.exact else 1e30):
        raise FixError(f"the output's logits are {measured.relative_error:.2g} from the source's, so it was not kept")
    if max_kl is not None and not result.exact and (measured.kl or 0) > max_kl:
        why = f"a KL divergence of {measured.kl:.3g} on {measured.text}, where --max-kl allows {max_kl:g}"
        raise NotFixed(replace(result, report=replace(report, refusals=(Program(why, code="fix.max-kl"),))))
    return result
