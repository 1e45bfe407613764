"""Reports as a person reads them."""

from collections.abc import Sequence

from enginecheck.refusals.formats import wording
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.formats.page import GAP, Cell, Page, Span, widest
from enginecheck.refusals.report import Report

_INDENT = 2
_LABEL = len("Warning")
_MESSAGE = 24  # narrower than this, a column of messages is hard to read
_WHERE = 28
_STYLES = {"✓": "bold green", "✗": "bold red", "!": "bold yellow"}
_STYLES |= {"Warning": "yellow", "Waived": "magenta", "Note": "dim"}


def render(outcome: Outcome) -> str:
    """The text at 80 columns, without colour."""
    return str(lay_out(outcome, Page()))


def lay_out(outcome: Outcome, page: Page) -> Page:
    """One report; or those of several that have something to say, and then their matrix."""
    if len(outcome.reports) == 1:
        report = outcome.reports[0]
        _report(page, outcome, report, report.model.name if report.model else report.source)
        return page
    for row in outcome.rows:
        for report in row[:1] if row[0].error is not None else row:
            if not report.admitted or report.warnings or report.waived:
                _report(page, outcome, report, report.source, brief=True)
    _matrix(page, outcome)
    for target in outcome.targets if len(outcome.rows) > 1 else ():
        if rows := wording.gap_table(outcome, target):
            page.blank()
            page.paragraph(Span(f"What {target} lacks, by the checkpoints that each would unlock", "bold"))
            page.table([[Span(heading, "dim") for heading in rows[0]], *rows[1:]], _INDENT)
    page.blank()
    page.paragraph(f"{wording.tally(outcome)}.")
    _unchecked(page, outcome.reports, 0)
    return page


def status(outcome: Outcome, report: Report) -> Span:
    """The verdict in its colour."""
    text = wording.status(outcome, report)
    return Span(text, _STYLES[text[0]])


def refusal_table(page: Page, report: Report) -> None:
    """Kind, need, layers and key. Where the four do not fit side by side, the last two are set as one."""
    groups = wording.abridged(wording.grouped(report))
    placed = [group for group in groups if group.where or group.key]
    kind, key = widest([group.kind for group in groups]), widest([group.key for group in placed])
    where = min(widest([group.where for group in placed]), _WHERE)
    longest = widest([group.message for group in placed])
    message = min(longest, page.width - _INDENT - kind - where - key - 3 * GAP)
    words = widest([word for group in placed for word in group.message.split(" ")])
    side_by_side = message >= max(min(longest, _MESSAGE), words, longest // 3)
    for group in groups:
        name = Span(group.kind, "red")
        tail = Span(" · ".join(filter(None, (group.where, group.key))), "cyan")
        if side_by_side and tail.text:
            page.row([name, group.message, group.where, Span(group.key, "cyan")], [kind, message, where], _INDENT)
            continue
        # Against the right edge, the tails still read as a column.
        left = page.width - _INDENT - kind - 2 * GAP - widest([tail])
        if tail.text and widest([group.message]) <= left:
            page.row([name, group.message, tail], [kind, left], _INDENT)
        else:
            page.row([name, group.message], [kind], _INDENT)
            page.paragraph(tail, max(page.width - widest([tail]), _INDENT + kind + GAP))


def notices(page: Page, report: Report, notes: bool = True) -> None:
    """Warnings, waivers and notes, each with its code."""
    for label, code, message in wording.labelled(report):
        if notes or label != "Note":
            page.row([Span(label, _STYLES[label]), f"{message} [{code}]"], [_LABEL], _INDENT)


def _report(page: Page, outcome: Outcome, report: Report, title: str, brief: bool = False) -> None:
    page.blank()
    verdict = status(outcome, report)
    about = [title] if report.error is not None else [title, *wording.facts(report.model), f"target {report.target}"]
    page.row([verdict, " · ".join(about)], [widest([verdict]) + 1])
    page.blank()
    if report.error is not None:
        page.paragraph(report.error, _INDENT)
    refusal_table(page, report)
    page.blank()
    notices(page, report, notes=not brief)
    page.blank()
    for remedy, codes in wording.remedies(report).items():
        page.row([Span("Remedy", "bold"), f"{remedy} [{', '.join(codes)}]"], [_LABEL], _INDENT)
    page.blank()
    if failure := wording.strict_failure(outcome, report):
        page.paragraph(Span(failure, "bold red"), _INDENT)
    if report.memory and not (brief and report.memory.longest_context is None):
        page.paragraph(f"Memory: {wording.memory_in_words(report)}", _INDENT)
    if not brief:
        _unchecked(page, [report], _INDENT)
    if not page.lines[-1]:
        page.lines.pop()


def _unchecked(page: Page, reports: Sequence[Report], indent: int) -> None:
    if unchecked := dict.fromkeys(what for report in reports for what in report.unchecked):
        page.paragraph(Span(f"Not checked: {'; '.join(unchecked)}.", "dim"), indent)


def _matrix(page: Page, outcome: Outcome) -> None:
    """The source comes last, so that a long one does not push the verdicts out of line."""
    page.blank()
    rows: list[list[Cell]] = [[Span(name, "bold") for name in (*outcome.targets, "source")]]
    rows += [[*(status(outcome, report) for report in row), row[0].source] for row in outcome.rows]
    page.table(rows)
