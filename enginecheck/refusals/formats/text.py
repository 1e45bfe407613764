"""Reports as a person reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from enginecheck.refusals.catalogue import CAUSES
from enginecheck.refusals.formats import gating, matrix, wording
from enginecheck.refusals.formats.memory import memory_in_words
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.formats.page import Cell, Page, Span, phrases, widest
from enginecheck.refusals.formats.reasons import has_details
from enginecheck.refusals.report import Report

_INDENT = 2
_LABEL = len("Attention") - _INDENT  # so that a block's rows line up with its message
_STYLES = {"Warning": "yellow", "Waived": "magenta", "Note": "dim"}


def render(outcome: Outcome) -> str:
    """The text at 80 columns, without colour."""
    return str(lay_out(outcome, Page()))


def lay_out(outcome: Outcome, page: Page, details: bool = True) -> Page:
    """One report; or the matrix of several, after the `details` of those that have something to say."""
    said: set[str] = set()
    if outcome.is_single:
        return lay_out_run(outcome, lay_out_one(outcome, outcome.reports[0], page))
    for row in outcome.rows:
        for report in row[:1] if row[0].error is not None else row:
            if has_details(outcome, report) if details else report.error is not None and len(outcome.rows) > 1:
                _report(page, outcome, report, report.source, said, brief=True)
    matrix.lay_out(outcome, page)
    for target in outcome.targets if details and len(outcome.rows) > 1 else ():
        if rows := wording.gap_table(outcome, target):
            page.blank()
            page.paragraph(Span(f"What {target} lacks, by the checkpoints that each would unlock", "bold"))
            page.table([[Span(heading, "dim") for heading in rows[0]], *rows[1:]], _INDENT)
    page.blank()
    page.paragraph(f"{wording.tally(outcome)}.")
    _unchecked(page, outcome.reports, 0)
    return lay_out_run(outcome, page)


def lay_out_one(outcome: Outcome, report: Report, page: Page) -> Page:
    """One report in full, without what concerns the whole run."""
    _report(page, outcome, report, report.model.name if report.model else report.source, set())
    return page


def findings(page: Page, report: Report, said: set[str], notes: bool = True, outcome: Outcome | None = None) -> None:
    """A block for each refusal and warning, and a line for each waiver and note.

    `said` has the sentences of remedies that this run has printed, which are not printed again.
    """
    outcome = outcome or Outcome([report])
    if wording.cannot_judge(report):
        page.blank()
        page.paragraph(Span(wording.CANNOT_JUDGE, "yellow"), _INDENT)
    # Refusals that differ only in their message, such as missing tensors, share a block.
    groups = wording.abridged(wording.grouped(report, outcome))
    for group, alike in groupby(groups, lambda each: each._replace(message="")):
        rows = {"where": [group.where, group.key], "code": [group.code, CAUSES.get(group.cause, ""), group.standing]}
        _block(page, Span(group.kind, "bold red"), [each.message for each in alike], rows, group.remedy, said)
    for warning in (*report.warnings, *gating.raised(outcome, report)):
        key = "" if (warning.key or "") in warning.message else warning.key or ""
        rows = {"where": [key], "code": [warning.code, gating.standing(outcome, report, warning)]}
        label = Span("Warning" if warning in report.warnings else "Note", "bold yellow")
        _block(page, label, [warning.message], rows, wording.warning_remedy(report, warning), said)
    page.blank()
    rest = replace(report, notes=tuple(note for note in report.notes if not outcome.fails(report, note)))
    notices(page, rest, ("Waived", "Note") if notes else ("Waived",))
    page.blank()


def notices(page: Page, report: Report, labels: Sequence[str]) -> None:
    """A line for each warning, waiver or note that has one of `labels`."""
    for label, code, message in wording.labelled(report):
        if label in labels:
            page.row([Span(label, _STYLES[label]), f"{message} [{code}]"], [_LABEL], _INDENT)


def _block(
    page: Page, kind: Span, messages: list[str], rows: Mapping[str, list[str]], remedy: str, said: set[str]
) -> None:
    page.blank()
    for place, message in enumerate(messages):
        page.row(["" if place else kind, message], [max(widest([kind]), _LABEL + _INDENT)], _INDENT)
    lines: list[tuple[str, Cell]] = [(label, phrases(parts, "cyan")) for label, parts in rows.items() if any(parts)]
    new = wording.unsaid(remedy, said) or ["as above"] * bool(remedy)
    lines += [("" if place else "remedy", sentence) for place, sentence in enumerate(new)]
    for label, cell in lines:
        page.row([Span(label, "dim"), cell], [_LABEL], 2 * _INDENT)


def _report(page: Page, outcome: Outcome, report: Report, title: str, said: set[str], brief: bool = False) -> None:
    page.blank()
    verdict = matrix.status(outcome, report)
    about = [title] if report.error is not None else [title, *wording.facts(report.model), f"target {report.target}"]
    about += wording.unchecked_parts(report)
    page.row([verdict, phrases(about)], [widest([verdict]) + 1])
    page.blank()
    if report.error is not None:
        for line in report.error.split("\n") if report.error_code == wording.ENGINE_FAILED else [report.error]:
            page.paragraph(line, _INDENT)
    findings(page, report, said, notes=not brief, outcome=outcome)
    for remark in gating.remarks(outcome, report):
        page.paragraph(Span(remark, "" if outcome.passed(report) else "bold red"), _INDENT)
    if report.memory and not (brief and report.memory.longest_context is None):
        page.paragraph(f"Memory: {memory_in_words(report)}", _INDENT)
    if report.evidence:
        page.paragraph(f"Probed: {wording.evidence_in_words(report)}", _INDENT)
    if not brief:
        _unchecked(page, [report], _INDENT)
    if not page.lines[-1]:
        page.lines.pop()


def _unchecked(page: Page, reports: Sequence[Report], indent: int) -> None:
    if unchecked := dict.fromkeys(what for report in reports for what in report.unchecked):
        page.paragraph(Span(f"Not checked: {'; '.join(unchecked)}.", "dim"), indent)


def lay_out_run(outcome: Outcome, page: Page) -> Page:
    """What concerns the whole run: the findings that have gone, and why it passes or fails."""
    if rows := gating.gone_table(outcome):
        page.blank()
        page.paragraph(Span(gating.GONE, "bold"))
        page.table([[Span(heading, "dim") for heading in rows[0]], *rows[1:]], _INDENT)
    for place, sentence in enumerate(gating.summary(outcome)):
        if not place:
            page.blank()
        page.paragraph(sentence)
    return page
