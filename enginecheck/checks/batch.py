"""Many sources against many targets, here or on any executor."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from enginecheck.checks.judging import judge
from enginecheck.checks.verdict import examine_fully
from enginecheck.examine.options import ConfigLike, Options, Source
from enginecheck.loader import Progress
from enginecheck.lowering import Target, load_target
from enginecheck.lowering.target import TargetLike, selected
from enginecheck.refusals import CheckpointError, Report
from enginecheck.refusals.addresses import without_secrets_in

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Job(NamedTuple):
    """One source, with its own targets and options."""

    source: Source
    targets: Sequence[Target]
    options: Options


def check_many(
    sources: Iterable[Source],
    target: TargetLike | Iterable[TargetLike] = "builtin",
    context: int | None = None,
    config: ConfigLike = None,
    ignore: Iterable[str] = (),
    deep: bool = False,
    *,
    memory: int | str | None = None,
    precision: str = "exact",
    sessions: int = 1,
    tensor_parallel: int = 1,
    kv_dtype: str | None = None,
    gpu: str | float | None = None,
    config_only: bool = False,
    text_only: bool = False,
    as_family: str | None = None,
    base: Source | None = None,
    adapter: Source | None = None,
    mmproj: Source | None = None,
    executor: "Executor | None" = None,
    progress: Progress | None = None,
) -> list[Report]:
    """`check` on each source in order, with a report for each target in order. A source is read only once.

    The target "all" stands for every shipped one.
    A source that cannot be checked gives reports with `error`. A bad option or target raises before any is opened.
    `executor` runs one task a source and is left open; `progress` is then told only of finished sources.
    """
    if isinstance(sources, str | os.PathLike):
        raise TypeError("sources must be a list of sources; `check` takes a single one")
    sources = list(sources)
    targets = list(map(load_target, selected([target] if isinstance(target, str | os.PathLike | Target) else target)))
    if not targets:
        raise ValueError("give at least one target")
    options = Options(
        context=context,
        config=config,
        ignore=ignore,
        deep=deep,
        config_only=config_only,
        text_only=text_only,
        as_family=as_family,
        memory=memory,
        precision=precision,
        sessions=sessions,
        tensor_parallel=tensor_parallel,
        kv_dtype=kv_dtype,
        gpu=gpu,
        base=base,
        adapter=adapter,
        mmproj=mmproj,
        progress=None if executor else progress,
    )
    return run_jobs([Job(source, targets, options) for source in sources], executor, progress)


def run_jobs(jobs: Sequence[Job], executor: "Executor | None" = None, progress: Progress | None = None) -> list[Report]:
    """The reports of each job in order. One that fails gives reports with `error`, and the others go on."""
    futures = [executor.submit(_check_one, job) for job in jobs] if executor else []
    reports: list[Report] = []
    try:
        for done, job in enumerate(jobs):
            if progress and len(jobs) > 1:
                progress("Checking sources", done, len(jobs))
            try:
                reports += futures[done].result() if executor else _check_one(job)
            except Exception as error:  # a worker died, or could not be sent the task
                reports += unreadable(job, f"The check did not finish: {described(error)}")
    finally:
        for future in futures:
            future.cancel()
    return reports


def described(error: BaseException) -> str:
    """An unexpected exception in one line, with the place that raised it."""
    place, trace = "", error.__traceback__
    while trace:
        place = f" (in {os.path.basename(trace.tb_frame.f_code.co_filename)}, line {trace.tb_lineno})"
        trace = trace.tb_next
    return f"{type(error).__name__}: {without_secrets_in(str(error))[:300]}".removesuffix(": ") + place


def _check_one(job: Job) -> list[Report]:
    try:
        examined = examine_fully(job.source, job.options)
        return [judge(examined, target) for target in job.targets]
    except CheckpointError as error:
        return unreadable(job, str(error), error.code)
    except Exception as error:  # one source must not cost the others their verdicts
        return unreadable(job, f"Internal error in enginecheck: {described(error)}")


def unreadable(job: Job, error: str, code: str = "source.unfinished") -> list[Report]:
    """The reports of a job that gave no verdict."""
    return [Report(os.fsdecode(job.source), target.name, error=error, error_code=code) for target in job.targets]
