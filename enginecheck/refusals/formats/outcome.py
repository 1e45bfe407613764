"""The reports of one run taken together: the exit code, the matrix, and what each target should add next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import fsum
from typing import NamedTuple

from enginecheck.refusals.features import features
from enginecheck.refusals.gate import Finding, Gate, Policy
from enginecheck.refusals.kinds import Format, Limit, Refusal
from enginecheck.refusals.report import Report

VERDICTS = ("admitted", "refused", "unreadable")  # in the order of their exit codes


class Gap(NamedTuple):
    """Something that a target lacks, with the sources that it concerns."""

    feature: str
    needed_by: list[str]
    unlocks: list[str]  # those that lack nothing else
    cumulative: int  # how many are unlocked by this one and all that rank above it


@dataclass(frozen=True, eq=False, repr=False)
class Outcome:
    """The first source's report for each of its targets, then the second's, and so on.

    `strict` holds for the sources that have no policy of their own in `gate`.
    """

    reports: Sequence[Report]
    strict: bool = False
    gate: Gate = Gate()  # noqa: RUF009 (it is immutable)

    @cached_property
    def targets(self) -> list[str]:
        """The matrix's columns."""
        return list(dict.fromkeys(report.target for report in self.reports))

    @cached_property
    def rows(self) -> list[Sequence[Report]]:
        """The reports of each source."""
        rows: list[list[Report]] = []
        for report in self.reports:
            # Two URLs that differ only in their secrets have one name.
            if not rows or any(each.source != report.source or each.target == report.target for each in rows[-1]):
                rows.append([])
            rows[-1].append(report)
        return list(rows)

    def cells(self, row: Sequence[Report]) -> list[Report | None]:
        """A row's report for each column; None for a target that its source was not judged for."""
        return list(map({report.target: report for report in row}.get, self.targets))

    @property
    def is_single(self) -> bool:
        """Whether it is written as one report. A tree is a batch, however few checkpoints it holds."""
        return len(self.reports) == 1 and self.gate.root is None

    @property
    def verdict(self) -> str:
        """The worst one."""
        return max((report.verdict for report in self.reports), key=VERDICTS.index)

    @cached_property
    def exit_code(self) -> int:
        """2 if a source is unreadable, else 1 if a finding fails, else 0."""
        return 2 if self.verdict == "unreadable" else int(not all(map(self.passed, self.reports)))

    @cached_property
    def is_gated(self) -> bool:
        """Whether anything but the verdicts and --strict decides the exit code."""
        policies = {self.policy(report)._replace(strict=False) for report in self.reports}
        return bool(self.gate.baseline) or policies != {Policy()}

    def policy(self, report: Report) -> Policy:
        """What fails for a report's source."""
        return self.gate.policies.get(report.source) or self._policy

    @cached_property
    def _policy(self) -> Policy:
        return self.gate.policy._replace(strict=self.strict)

    def counts(self, report: Report, finding: Finding) -> bool:
        """Whether a finding fails unless the baseline has it."""
        policy = self.policy(report)
        if isinstance(finding, Refusal):
            return finding.cause in policy.fail_on
        return finding.code in policy.raised or (policy.strict and finding in report.warnings)

    def is_known(self, report: Report, finding: Finding) -> bool:
        """Whether the baseline has a finding."""
        baseline = self.gate.baseline
        return baseline is not None and finding in baseline.known.get((report.source, report.target), ())

    def fails(self, report: Report, finding: Finding) -> bool:
        """Whether a finding gives exit code 1."""
        return self.counts(report, finding) and not self.is_known(report, finding)

    def passed(self, report: Report) -> bool:
        """Whether a report alone would give exit code 0."""
        findings: tuple[Finding, ...] = (*report.refusals, *report.warnings, *report.notes)
        return report.error is None and not any(self.fails(report, each) for each in findings)

    def gaps(self, target: str) -> list[Gap]:
        """What `target` lacks, with what unlocks the most sources first."""
        # None stands for a fault of the checkpoint, which no feature mends.
        lacks = [
            (each.source, frozenset(map(_feature, each.refusals))) for each in self.reports if each.target == target
        ]
        sets = Counter(lacking for _, lacking in lacks if lacking)

        def rank(feature: str) -> tuple[int, float, int, str]:
            counts = {lacking: count for lacking, count in sets.items() if feature in lacking}
            share = fsum(count / len(lacking) for lacking, count in counts.items() if None not in lacking)
            return -sets[frozenset([feature])], -share, -sum(counts.values()), feature

        ranked = sorted({feature for lacking in sets for feature in lacking if feature}, key=rank)
        return [
            Gap(
                feature,
                [source for source, lacking in lacks if feature in lacking],
                [source for source, lacking in lacks if len(lacking) == 1 and feature in lacking],
                sum(count for lacking, count in sets.items() if lacking.issubset(ranked[: place + 1])),
            )
            for place, feature in enumerate(ranked)
        ]


def _feature(refusal: Refusal) -> str | None:
    if isinstance(refusal, Format) and refusal.code == Format.default_code:
        return f"format {refusal.format}"
    if isinstance(refusal, Limit) and refusal.code != "limit.positions":
        return refusal.code
    return refusal.code if refusal.code in features() else None
