"""Reports as GitHub's Markdown, for a job's summary or a comment. What a checkpoint can influence is in code spans."""

from collections.abc import Iterable, Iterator, Sequence

from enginecheck.refusals.formats import gating, wording
from enginecheck.refusals.formats.escaping import code_span, without_commands
from enginecheck.refusals.formats.memory import memory_in_words
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.formats.reasons import NOT_ASKED, has_details, reasons
from enginecheck.refusals.report import Report
from enginecheck.refusals.words import and_more, counted, shown

_SECTIONS = 100  # GitHub shows no summary of more than 1 MiB


def render(outcome: Outcome) -> str:
    """A section for each report, after the matrix if there are several. Of very many, those that fail come first."""
    blocks = [] if outcome.is_single else list(_matrix(outcome))
    blocks.append("\n".join(f"- {sentence}" for sentence in gating.summary(outcome, code_span)))
    if gone := gating.gone_table(outcome):
        blocks += [f"### {gating.GONE}", table(gone[0], [list(map(_cell, row)) for row in gone[1:]])]
    said: set[str] = set()
    reports = outcome.reports
    if len(reports) > _SECTIONS:
        reports = sorted((each for each in reports if has_details(outcome, each)), key=outcome.passed)[:_SECTIONS]
    for report in reports:
        blocks += _section(outcome, report, said)
    if rest := len(outcome.reports) - len(reports):
        blocks.append(f"The matrix alone has the other {counted(rest, 'report')}; `-o html=FILE` has each in full.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def _cell(text: str) -> str:
    return code_span(text, in_table=True)


def _matrix(outcome: Outcome) -> Iterator[str]:
    yield f"## enginecheck: {wording.tally(outcome)}"
    if len(outcome.rows) == 1:
        rows = [[_cell(each.target), _verdict(outcome, each, 3)] for each in outcome.reports]
        yield table(["target", _cell(outcome.reports[0].source)], rows)
    else:
        rows = [
            [_cell(row[0].source), *(_verdict(outcome, each, 1) for each in outcome.cells(row))] for row in outcome.rows
        ]
        yield table(["source", *map(_cell, outcome.targets)], rows)
    for target in outcome.targets if len(outcome.rows) > 1 else ():
        if gaps := wording.gap_table(outcome, target):
            yield f"### What {code_span(target)} lacks, by the checkpoints that each would unlock"
            yield table(gaps[0], [[_cell(feature), *counts] for feature, *counts in gaps[1:]])


def _verdict(outcome: Outcome, report: Report | None, most: int) -> str:
    """A cell of the matrix, with its first reasons."""
    if report is None:
        return NOT_ASKED
    found = reasons(outcome, report)
    said = [_cell(str(each._replace(message=shown(each.message, 120)))) for each in found[:most]]
    return "<br>".join(filter(None, [wording.status(outcome, report), *said, and_more("", len(found) - most)]))


def _section(outcome: Outcome, report: Report, said: set[str]) -> Iterator[str]:
    yield f"### {wording.status(outcome, report)}: {code_span(report.source)} on {code_span(report.target)}"
    yield code_span(report.error or " · ".join([*wording.facts(report.model), *wording.unchecked_parts(report)]))
    if wording.cannot_judge(report):
        yield wording.CANNOT_JUDGE
    if groups := wording.abridged(wording.grouped(report, outcome)):
        headings = ["kind", "needs", "where", "key", "code", "cause", *["gate"] * any(g.standing for g in groups)]
        rows = [[g.kind, _cell(g.message), g.where, _cell(g.key), _cell(g.code), g.cause, g.standing] for g in groups]
        yield table(headings, [row[: len(headings)] for row in rows])
    notices = wording.labelled(report, outcome)
    yield "\n".join(f"- **{label}** {code_span(code)}: {code_span(message)}" for label, code, message in notices)
    remedies = [(group.code, group.remedy) for group in groups]
    for code, remedy in (*remedies, *((each.code, wording.warning_remedy(report, each)) for each in report.warnings)):
        if new := wording.unsaid(remedy, said):
            yield f"**Remedy** for {code_span(code)}: {without_commands(' '.join(new))}"
    for remark in gating.remarks(outcome, report):
        yield remark if outcome.passed(report) else f"**{remark}**"
    if report.memory:
        yield f"Memory: {memory_in_words(report)}"
    if report.evidence:
        yield f"Probed: {code_span(wording.evidence_in_words(report))}"
    if report.unchecked:
        yield f"Not checked: {code_span('; '.join(report.unchecked))}."
