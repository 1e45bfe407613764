"""The reports of one run taken together: the exit code, the matrix, and what each target should add next."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import fsum
from typing import NamedTuple

from enginecheck.refusals.features import features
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
    """A report for each source and target: the first source's for every target, then the second's, and so on."""

    reports: Sequence[Report]
    strict: bool = False

    @property
    def targets(self) -> list[str]:
        """The matrix's columns."""
        return list(dict.fromkeys(report.target for report in self.reports))

    @property
    def rows(self) -> list[Sequence[Report]]:
        """The reports of each source."""
        count = len(self.targets)
        return [self.reports[start : start + count] for start in range(0, len(self.reports), count)]

    @property
    def verdict(self) -> str:
        """The worst one."""
        return max((report.verdict for report in self.reports), key=VERDICTS.index)

    @property
    def exit_code(self) -> int:
        """The worst one."""
        return max(VERDICTS.index(self.verdict), int(not all(map(self.passed, self.reports))))

    def passed(self, report: Report) -> bool:
        """Whether a report alone would give exit code 0."""
        return report.admitted and not (self.strict and report.warnings)

    def gaps(self, target: str) -> list[Gap]:
        """What `target` lacks, with what unlocks the most sources first."""
        # None stands for a fault of the checkpoint, which no feature mends.
        lacks = [(each.source, set(map(_feature, each.refusals))) for each in self.reports if each.target == target]

        def rank(feature: str) -> tuple[int, float, int, str]:
            sets = [lacking for _, lacking in lacks if feature in lacking]
            share = fsum(1 / len(lacking) for lacking in sets if None not in lacking)
            return -sets.count({feature}), -share, -len(sets), feature

        ranked = sorted({feature for _, lacking in lacks for feature in lacking if feature}, key=rank)
        return [
            Gap(
                feature,
                [source for source, lacking in lacks if feature in lacking],
                [source for source, lacking in lacks if lacking == {feature}],
                sum(bool(lacking) and lacking.issubset(ranked[: place + 1]) for _, lacking in lacks),
            )
            for place, feature in enumerate(ranked)
        ]


def _feature(refusal: Refusal) -> str | None:
    if isinstance(refusal, Format) and refusal.code == Format.default_code:
        return f"format {refusal.format}"
    if isinstance(refusal, Limit) and refusal.code != "limit.positions":
        return refusal.code
    return refusal.code if refusal.code in features() else None
