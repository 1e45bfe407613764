"""One run of `check`: its checkpoints are chosen, each is checked with its own settings, and the gate is applied."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Literal

from enginecheck.checks.batch import Job, run_jobs, unreadable
from enginecheck.cli import common, executors, reporting, selection
from enginecheck.cli.common import UsageError
from enginecheck.cli.defaults import Defaults, Settings
from enginecheck.cli.progress import Meter
from enginecheck.cli.selection import SelectedSource, Selection
from enginecheck.examine.options import Options
from enginecheck.examine.waivers import Waivers
from enginecheck.loader import Progress
from enginecheck.loader.sources.locating import Located
from enginecheck.lowering import Target, load_target
from enginecheck.lowering.target import relabelled, selected
from enginecheck.refusals import Notice, Report
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.formats import Outcome
from enginecheck.refusals.gate import BaselineMatch, Gate, Policy

if TYPE_CHECKING:
    from enginecheck.checks.baseline import Baseline

Mode = Literal["named", "recursive", "changed"]

_REMOTE_JOBS = 8  # for a tree in a bucket, where a check mostly waits
_OPTIONS = [each.name for each in fields(Options) if each.name in Defaults._fields]


@dataclass(eq=False, repr=False)
class CheckRun:
    """What a command line asks for."""

    sources: Sequence[str]
    settings: Settings
    mode: Mode = "named"
    baseline: str | None = None
    scheduler: str | None = None
    _targets: dict[str, Target] = field(default_factory=dict)  # by the name or path that was given
    _located: dict[str, Located] = field(default_factory=dict)

    def outcome(self, outputs: Sequence[str] = ()) -> Outcome | None:
        """None if no changed file belongs to a checkpoint. `outputs` will be written, and so may be no inputs."""
        shared = self.settings.common
        self._job(SelectedSource("", shared))  # bad usage is found before any source is read
        baseline = self._read_baseline(outputs)
        remote = self.mode == "recursive" and not all(map(os.path.lexists, self.sources))
        jobs = shared.jobs or (_REMOTE_JOBS if remote else 1)
        with executors.dask(self.scheduler) if self.scheduler else executors.threads(jobs) as pool:
            with Meter("Searching" if self.mode == "recursive" else "Checking"):
                found = self._select(pool.map if pool and not self.scheduler else map)
            if not (chosen := found.chosen):
                return None
            pool = pool if self.scheduler or len(chosen) > 1 else None
            with Meter("Checking") as meter:
                work = [self._job(each, None if pool else meter) for each in chosen]
                self._require_no_inputs(outputs, work)
                checked = iter(
                    run_jobs([job for job, each in zip(work, chosen, strict=True) if not each.error], pool, meter)
                )
        rows = [(each, list(_reports(each, job, checked))) for each, job in zip(chosen, work, strict=True)]
        reports = [report for _, row in rows for report in row]
        unmatched_globs = self.settings.unmatched_globs if self.mode == "recursive" else ()
        gate = Gate(
            _policy(shared),
            {row[0].source: _policy(each.settings) for each, row in rows if each.settings is not shared},
            baseline and self._compare(baseline, reports, found),
            _root(found),
            found.passed_over,
            # A hook sees only a few of the models that the settings are for.
            _unmatched_ignores(rows) if self.mode != "changed" else (),
            unmatched_globs,
        )
        return Outcome(reports, shared.strict, gate)

    def _select(self, each: selection.Map) -> Selection:
        if self.mode == "changed":
            return selection.changed(self.sources, self.settings)
        return (selection.recursive if self.mode == "recursive" else selection.named)(self.sources, self.settings, each)

    def _job(self, chosen: SelectedSource, progress: Progress | None = None) -> Job:
        own, source = chosen.settings, chosen.source
        if own.config_only and own.deep:
            raise UsageError("--deep reads the weights, which --config-only leaves out")
        if own.text_only and own.mmproj:
            raise UsageError("--mmproj names a tower, which --text-only leaves out")
        if chosen.adapter_base:
            own, source = own._replace(base=None, adapter=source), self._once(chosen.adapter_base)
        values = {name: getattr(own, name) for name in _OPTIONS}
        values |= {
            name: self._for_worker(self._once(values[name]))
            for name in ("config", "base", "adapter", "mmproj")
            if values[name]
        }
        targets = {target.name: target for target in map(self._target, selected(own.target))}
        return Job(self._for_worker(source), list(targets.values()), Options(**values, progress=progress))

    def _once(self, source: str) -> Located:
        """A base that many share is looked up once."""
        return self._located.setdefault(source, Located(source))

    def _for_worker(self, source: str) -> str:
        """An absolute path for a Dask worker, whose working directory may differ."""
        return os.path.abspath(source) if self.scheduler and os.path.lexists(source) else source

    def _target(self, name: str) -> Target:
        """If two differ and have the same name, the second is labelled with its path."""
        if name not in self._targets:
            target, taken = load_target(name), {each.name: each for each in self._targets.values()}
            if taken.get(target.name, target) != target:
                target = relabelled(target, name if name not in taken else f"{name} (2)")
            self._targets[name] = taken.get(target.name, target)
        return self._targets[name]

    def _require_no_inputs(self, outputs: Sequence[str], jobs: Sequence[Job]) -> None:
        given = (
            each for job in jobs for each in (job.source, job.options.base, job.options.adapter, job.options.config)
        )
        sources = list(dict.fromkeys(each for each in given if isinstance(each, str))) if outputs else []
        for path in outputs:
            common.require_no_input(path, sources, reporting.target_files(self._targets))

    def _read_baseline(self, outputs: Sequence[str]) -> "Baseline | None":
        if self.baseline is None:
            return None
        from enginecheck.checks.baseline import BaselineError, read_baseline
        from enginecheck.loader.sources.folders import file_identity

        for path in outputs:
            if file_identity(path) == file_identity(self.baseline):
                raise UsageError(f"--output {path!r} is the baseline; to write that anew, run with --no-baseline")
        try:
            return read_baseline(self.baseline)
        except BaselineError as error:
            raise UsageError(str(error)) from None

    def _compare(self, baseline: "Baseline", reports: Sequence[Report], found: Selection) -> BaselineMatch:
        from enginecheck.checks.baseline import compare, is_within, path_name

        roots = list(map(path_name, found.roots))
        twice = {path_name(each.path) for each in found.passed_over if each.why == selection.TWICE}
        closed = [path_name(without_secrets(each.source)) for each in found.chosen if each.error]

        def was_sought(source: str) -> bool:
            above = next((each for each in roots if is_within(source, each)), None)
            hidden = source in twice or any(is_within(source, folder) for folder in closed)
            return above is not None and not hidden and not self.settings.excludes(source, above)

        root = _root(found)
        return compare(baseline, reports, lambda source: self.settings.of(source, root or "").raised, root, was_sought)


def _root(found: Selection) -> str | None:
    if not found.roots:
        return None
    from enginecheck.checks.baseline import common_folder, path_name

    return common_folder(path_name(os.path.dirname(each) if os.path.isfile(each) else each) for each in found.roots)


def _policy(settings: Defaults) -> Policy:
    return Policy(settings.strict, tuple(settings.fail_on), tuple(settings.raised))


def _reports(chosen: SelectedSource, job: Job, checked: Iterator[Report]) -> Iterator[Report]:
    """A job's reports, under the name that its source was given or found by."""
    reports = iter(unreadable(job, str(chosen.error), chosen.error.code)) if chosen.error else checked
    for _, report in zip(job.targets, reports, strict=False):
        if chosen.adapter_base:
            base = without_secrets(chosen.adapter_base)
            note = Notice("adapter.base", f"a LoRA adapter, checked with its base {base}")
            error = report.error and f"This LoRA adapter cannot be checked with its base {base}. {report.error}"
            model = report.model and replace(report.model, name=os.path.basename(os.path.abspath(chosen.source)))
            report = replace(
                report, model=model, adapter_base=base, notes=(note, *report.notes) * (not error), error=error
            )
        yield report if report.source == chosen.source else replace(report, source=chosen.source)


def _unmatched_ignores(rows: Sequence[tuple[SelectedSource, Sequence[Report]]]) -> list[str]:
    """Those that waived nothing, though a source that they hold for was judged."""
    used: dict[str, bool] = {}
    for chosen, row in rows:
        waived = [each for report in row for each in report.waived]
        for pattern in chosen.settings.ignore if row[0].error is None else ():
            used[pattern] = used.get(pattern) or any(map(Waivers([pattern]).covers, waived))
    return [pattern for pattern, matched in used.items() if not matched]
