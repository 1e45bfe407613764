"""What a cell of the matrix says beside its verdict, in every format that has the matrix."""

from typing import NamedTuple

from enginecheck.refusals.catalogue import CAUSES
from enginecheck.refusals.formats import gating, wording
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.report import Report
from enginecheck.refusals.words import and_more

NOT_ASKED = "–"  # the cell of a target that a source was not judged for


class Reason(NamedTuple):
    """The findings of one code and standing, in the words of the first.

    `label` is empty for a refusal or an error, and `code` for the parts of a model that were not checked.
    """

    code: str
    message: str
    standing: str = ""
    label: str = ""

    def __str__(self) -> str:
        return f"{self.label}: " * bool(self.label) + self.message + f" ({self.standing})" * bool(self.standing)


def reasons(outcome: Outcome, report: Report) -> list[Reason]:
    """Why a report is not simply admitted. What fails the run comes first, and a fault before a doubt."""
    if report.error is not None:
        return [Reason(report.error_code or "unreadable", report.error.partition("\n")[0])]
    found = [
        (group.standing in (gating.KNOWN, gating.NOT_FAILING), Reason(group.code, _need(group), group.standing))
        for group in sorted(wording.grouped(report, outcome), key=lambda each: list(CAUSES).index(each.cause))
    ]
    if report.admitted and (parts := wording.unchecked_parts(report)):
        found.append((True, Reason("", ", ".join(parts))))
    for label, notices in (("warning", report.warnings), ("note", gating.raised(outcome, report))):
        for each in notices:
            reason = Reason(each.code, each.message, gating.standing(outcome, report, each), label)
            found.append((not outcome.fails(report, each), reason))
    found += [(True, Reason(each.code, str(each), label="waived")) for each in report.waived]
    alike: dict[Reason, list[Reason]] = {}
    for _, reason in sorted(found, key=lambda each: each[0]):
        alike.setdefault(reason._replace(message=""), []).append(reason)
    return [first._replace(message=and_more(first.message, len(rest), "like it")) for first, *rest in alike.values()]


def _need(group: wording.Group) -> str:
    """A cell has no place for the kind, without which a tensor's name or a bare value says nothing."""
    return f"{group.kind}: {group.message}" if group.kind != "Program" else group.message


def has_details(outcome: Outcome, report: Report) -> bool:
    """Whether a report among many is worth more than its cell."""
    says = report.refusals or report.warnings or report.waived
    return not outcome.passed(report) or bool(says and not gating.is_all_known(outcome, report))
