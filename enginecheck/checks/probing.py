"""`probe`: whether an installed engine computes the model in a source, shown on a tiny twin."""

import math
import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from enginecheck.checks.judging import judge
from enginecheck.checks.verdict import examine_fully
from enginecheck.examine.examined import Examined
from enginecheck.examine.options import ConfigLike, Options, Source
from enginecheck.loader import Progress
from enginecheck.lowering import load_target
from enginecheck.refusals import Findings, Program, Refusal, Report
from enginecheck.refusals.report import Evidence
from enginecheck.runtimes.command.probe import command_runner
from enginecheck.runtimes.probing.agreement import ProbeInput
from enginecheck.runtimes.probing.conclusions import Probe
from enginecheck.runtimes.probing.interpreted import Interpreted
from enginecheck.runtimes.probing.new_family import NewFamily
from enginecheck.runtimes.probing.process import EngineProcess, scratch_folder
from enginecheck.runtimes.probing.runner import Runner, runner_for
from enginecheck.runtimes.probing.subjects import Subject
from enginecheck.runtimes.probing.trials import Trial
from enginecheck.runtimes.transformers.probe import REFERENCE
from enginecheck.runtimes.twins import NoTwin

_UNKNOWN_FAMILY = "program.unknown-family"
_ABOUT_OTHER_ENGINES = ("config.rope-theta", "quant.activations")  # notes that a measurement replaces
_NEW_FAMILY = "If your transformers knows this family, name its Python with `--reference-python PATH`."


def probe(
    source: Source,
    engine: str = "mlx",
    python: Source | None = None,
    context: int | None = None,
    *,
    converter: Source | None = None,
    keep: Source | None = None,
    reference_python: Source | None = None,
    runner: str | Sequence[Source] | None = None,
    timeout: float = 300,
    config: ConfigLike = None,
    config_only: bool = False,
    deep: bool = False,
    ignore: Iterable[str] | None = (),
    progress: Progress | None = None,
) -> Report:
    """Run a twin of `source` in the `engine` that `python` has, and compare its logits with the reference's.

    With a `runner` command, `engine` is only a name. `keep` is a new or empty folder to leave the twin in. The
    transformers of `reference_python` is the reference for a family that enginecheck does not know.
    Raises EngineError if the engine is absent, crashes or gives no answer in `timeout` seconds, CheckpointError for
    what is no readable checkpoint, and ValueError for a bad argument.
    """
    command = shlex.split(runner) if isinstance(runner, str) else [os.fspath(each) for each in runner or ()]
    if runner is not None and (not command or python):
        raise ValueError("a runner is one whole command, which names its own Python")
    if not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    chosen = command_runner(engine) if command else runner_for(engine)
    kept = None if keep is None else _free_folder(keep)
    options = Options(
        context=context, config=config, config_only=config_only, deep=deep, ignore=ignore, progress=progress
    )
    examined = examine_fully(source, options)
    _require_container(chosen, examined.checkpoint.container, converter)
    settings = {"converter": converter and os.path.abspath(converter), "command": command}
    with scratch_folder() as scratch, ExitStack() as stack:
        process = stack.enter_context(EngineProcess(chosen, scratch, python_of(python), timeout, settings))
        reference = None
        if reference_python and any(each.code == _UNKNOWN_FAMILY for each in examined.findings.refusals):
            reference = stack.enter_context(EngineProcess(REFERENCE, scratch, python_of(reference_python), timeout))
        return probe_examined(examined, engine, process, scratch, reference, kept)


def probe_examined(
    examined: Examined,
    engine: str,
    process: EngineProcess,
    scratch: Path,
    reference: EngineProcess | None = None,
    kept: Path | None = None,
) -> Report:
    """`probe` in an engine that is running already, and may serve further checkpoints."""
    runner, found = process.runner, _faults(examined)
    if subject := _subject(examined, scratch, runner, reference, found):
        result = Probe(process, subject)
        found.extend(result.findings)
        evidence, unseen = _evidence(result.trial, kept), _unseen(result.trial, examined)
    else:
        facts = process.ask()
        evidence = Evidence(runner.name, facts["version"], facts["device"], facts["precision"], "no reference", 0)
        unseen = ["the engine's logits"]
    # Without a plan, nothing is held to the builtin engine's lists.
    bare = replace(examined, plan=None, findings=found, unchecked=[*examined.unchecked, *unseen, *runner.unchecked])
    report = judge(bare, replace(load_target("builtin"), name=engine))
    return replace(report, model=examined.model(), evidence=evidence)


def python_of(path: Source | None) -> str | None:
    """An environment's folder stands for its Python."""
    if path is None:
        return None
    path = os.path.expanduser(path)
    return os.path.join(path, "bin", "python") if os.path.isdir(path) else path


def _free_folder(keep: Source) -> Path:
    folder = Path(keep)
    try:
        if os.path.lexists(folder) and any(folder.iterdir()):
            raise ValueError(f"{folder} is not empty, and the twin is kept only in a new or empty folder")
    except OSError as error:
        raise ValueError(f"the twin cannot be kept in {folder}: {error.strerror}") from None
    return folder


def _require_container(runner: Runner, container: str, converter: Source | None) -> None:
    if container not in runner.containers:
        raise ValueError(f"{runner.name} is probed with {' or '.join(runner.containers)}, and this is {container}")
    if container in runner.converts and converter is None:
        raise ValueError(f"{runner.name} needs its converter for {container}: pass --converter convert_hf_to_gguf.py")
    if converter is not None and not os.path.exists(converter):
        raise ValueError(f"there is no converter at {os.fspath(converter)}")


def _faults(examined: Examined) -> Findings:
    """The source's own findings. What only enginecheck lacks says nothing about another engine, and so is unknown."""

    def recast(refusal: Refusal) -> Refusal:
        if refusal.code == _UNKNOWN_FAMILY and examined.checkpoint.container != "gguf":
            return replace(refusal, advice=_NEW_FAMILY)
        if refusal.cause == "target":
            return Program(
                f"enginecheck has no reference for {refusal.message}", code="probe.no-reference", key=refusal.key
            )
        return refusal

    own = examined.findings
    # Whether the engine reads a storage format is for the twin to show.
    refusals = [each for each in own.refusals if each.code not in ("tensor.format", "quant.scheme")]
    notes = [each for each in own.notes if each.code not in _ABOUT_OTHER_ENGINES]
    return Findings(list(map(recast, refusals)), list(own.warnings), notes)


def _subject(
    examined: Examined, scratch: Path, runner: Runner, reference: EngineProcess | None, found: Findings
) -> Subject | None:
    """None if there is no twin, for which `found` then has a refusal."""
    tokenizer = examined.checkpoint.container in runner.tokenizer
    try:
        if reference is None:
            known = Interpreted(examined, scratch, tokenizer)
            found.refusals += known.faults
            return known
        found.refusals[:] = [each for each in found.refusals if each.code != _UNKNOWN_FAMILY]
        if tokenizer:
            raise NoTwin("probe.reference", f"{runner.name} needs a tokenizer, which the twin of a new family lacks")
        new = NewFamily(examined, scratch, reference)
        found.refusals += new.faults
        return new
    except NoTwin as error:
        if error.refusal.code != "twin.no-program" or not examined.waivers.split(found.refusals)[0]:
            found.refuse(error.refusal)
        if not examined.waivers.split(found.refusals)[0]:
            found.refuse(Program(f"nothing was probed: {error}", code="probe.no-reference"))
        return None


def _evidence(trial: Trial, kept: Path | None) -> Evidence:
    subject, answer = trial.subject, trial.answer
    if kept is not None:
        _keep(trial, kept)
    figures = trial.error(), trial.error(decoding=False), trial.error(decoding=True), trial.tolerance
    worst, prefill, decoding, tolerance = (each if math.isfinite(each) else None for each in figures)
    facts = trial.engine.runner.name, answer.version, answer.device, answer.precision, subject.reference
    return Evidence(*facts, len(subject.ids), worst, prefill, decoding, tolerance, str(kept) if kept else None)


def _keep(trial: Trial, folder: Path) -> None:
    """The twin, with the reference's logits and the engine's. No file is replaced."""
    subject, feed = trial.subject, ProbeInput(tuple(trial.subject.ids))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file in subject.path.iterdir() if subject.path.is_dir() else [subject.path]:
            with file.open("rb") as old, (folder / file.name).open("xb") as new:
                shutil.copyfileobj(old, new)
        for name, logits in (("reference", subject.logits(feed)), ("engine", trial.seen.get(feed))):
            if logits is not None:
                with (folder / f"{name}.npz").open("xb") as new:
                    np.savez(new, ids=feed.ids, logits=logits)
    except OSError as error:
        raise ValueError(f"the twin cannot be kept in {folder}: {error.strerror}") from None


def _unseen(trial: Trial, examined: Examined) -> list[str]:
    unseen = ["what depends on the real sizes, such as memory and kernels"]
    if trial.seen and math.isnan(trial.error(decoding=True)):
        unseen.append("cached decoding (the runner gave no `decoded`)")
    if (context := examined.options.context) and context < (examined.traced.limit or math.inf):
        unseen.append(f"inputs of more than {context:,} tokens")
    return unseen
