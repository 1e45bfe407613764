"""The matrix of sources and targets in a terminal, with the reason in each cell that has one."""

from collections.abc import Iterable, Sequence

from enginecheck.refusals.formats import wording
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.formats.page import GAP, Cell, Page, Span, phrases, widest
from enginecheck.refusals.formats.reasons import NOT_ASKED, Reason, reasons
from enginecheck.refusals.report import Report
from enginecheck.refusals.sizes import in_bytes
from enginecheck.refusals.words import and_more

_STYLES = {"✓": "bold green", "✗": "bold red", "!": "bold yellow", "?": "bold yellow", "~": "yellow"}
_MOST = 3  # reasons in a cell
_KEY = 40  # entries; a longer key has one for each code
_SOURCE = 24  # columns that a grid leaves for the source


def status(outcome: Outcome, report: Report) -> Span:
    """The verdict in its colour."""
    text = wording.status(outcome, report)
    return Span(text, _STYLES[text[0]])


def lay_out(outcome: Outcome, page: Page) -> None:
    """A line for each target of one source, or else for each source."""
    page.blank()
    if len(outcome.rows) == 1 and len(outcome.targets) > 1:
        _by_target(outcome, page)
        return
    # The source comes last, so that a long one does not push the verdicts out of line.
    heading: list[Cell] = [Span(name, "bold") for name in (*outcome.targets, "source")]
    rows = [
        heading,
        *([*(_coded(outcome, each) for each in outcome.cells(row)), row[0].source] for row in outcome.rows),
    ]
    *verdicts, sources = map(widest, zip(*rows, strict=True))
    if len(verdicts) == 1 or sum(verdicts) + GAP * len(verdicts) + min(sources, _SOURCE) <= page.width:
        page.table(rows)
    else:
        _numbered(outcome, page, heading)


def _by_target(outcome: Outcome, page: Page) -> None:
    first = outcome.reports[0]
    page.paragraph(phrases([first.source, *wording.facts(first.model)], "bold"))
    page.blank()
    rows: list[list[Cell]] = []
    above: list[Reason] = []
    for report in outcome.reports:
        found = reasons(outcome, report)
        lines = ["as above"] if found and found == above else [*map(str, found[:_MOST])]
        if len(found) > _MOST and found != above:
            lines.append(and_more("", len(found) - _MOST))
        if report.memory and report.memory.limit and report.admitted:
            lines.append(f"takes {in_bytes(report.memory.total)} of {in_bytes(report.memory.limit)}")
        verdict = status(outcome, report)
        rows.append([report.target, verdict._replace(text=verdict.text.replace("refused, cannot", "cannot"))])
        rows[-1].append(lines[0] if lines else "")
        rows += [["", "", line] for line in lines[1:]]
        above = found
    page.table(rows)


def _coded(outcome: Outcome, report: Report | None) -> Cell:
    if report is None:
        return NOT_ASKED
    verdict, found = status(outcome, report), reasons(outcome, report)
    if not found:
        return verdict
    first = f"{found[0].label} {found[0].code}".strip() or found[0].message
    return verdict._replace(text=f"{verdict.text} · {first}" + f" +{len(found) - 1}" * (len(found) > 1))


def _numbered(outcome: Outcome, page: Page, heading: Sequence[Cell]) -> None:
    """Where codes are too wide, a cell has a mark and numbers, and a key follows."""
    said = {id(report): reasons(outcome, report) for report in outcome.reports}
    entries = _entries(reason for found in said.values() for reason in found[: _MOST - 1])
    numbers = {entry: number for number, entry in enumerate(dict.fromkeys(entries.values()), 1)}
    marks: dict[str, dict[str, None]] = {}

    def cell(report: Report | None) -> Cell:
        if report is None:
            return NOT_ASKED
        verdict, found = status(outcome, report), said[id(report)]
        marks.setdefault(verdict.text[0], {})[verdict.text[2:]] = None
        first = ",".join(str(numbers[entries[reason]]) for reason in found[: _MOST - 1])
        return verdict._replace(text=f"{verdict.text[0]} {first}{'…' * (len(found) >= _MOST)}".strip())

    page.table([heading, *([*map(cell, outcome.cells(row)), row[0].source] for row in outcome.rows)])
    page.blank()
    page.paragraph(phrases([f"{mark} {' or '.join(words)}" for mark, words in marks.items()], "dim"))
    page.table(
        [
            [Span(str(number), "bold"), f"{reason} [{reason.code}]".removesuffix(" []")]
            for reason, number in numbers.items()
        ]
    )


def _entries(found: Iterable[Reason]) -> dict[Reason, Reason]:
    """The entry of the key that stands for each reason."""
    entries = {reason: reason for reason in found}
    if len(entries) <= _KEY:
        return entries
    alike: dict[Reason, list[Reason]] = {}
    for reason in entries:
        alike.setdefault(reason._replace(message=""), []).append(reason)
    for first, *rest in alike.values():
        example = first._replace(message=f"for example, {first.message}") if rest else first
        entries.update(dict.fromkeys((first, *rest), example))
    return entries
