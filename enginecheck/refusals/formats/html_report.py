"""Reports as one page that loads nothing else: the matrix, with filters, memory bars and each source's findings."""

import base64
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files

from enginecheck.refusals.catalogue import CAUSES
from enginecheck.refusals.formats import gating, wording
from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.formats.memory import memory_in_words
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.formats.reasons import NOT_ASKED, reasons
from enginecheck.refusals.report import Memory, Report
from enginecheck.refusals.sizes import in_bytes
from enginecheck.refusals.words import and_more, counted, shown, visible
from enginecheck.version import __version__

_CLASSES = {"✓": "good", "✗": "bad", "!": "unread", "?": "unsure", "~": "known"}
_FILTERS = ("Verdict", "Cause", "Code", "Gate", "Memory")
_SOURCE_WIDTH, _TARGET_WIDTH = 260, 135  # pixels; in a narrower window each row is stacked

_Tags = dict[tuple[str, str], int]  # a number for each choice of each filter, which the cells that match it carry


def render(outcome: Outcome) -> str:
    """The page. Its policy lets no script run but its own, and no resource load."""
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("report.css", "report.js"))
    style = style.replace("999px", f"{max(_SOURCE_WIDTH + _TARGET_WIDTH * len(outcome.targets), 600)}px")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    tags: _Tags = {}
    rows = [_row(outcome, row, tags) for row in outcome.rows]
    headings = "".join(f'<th scope="col">{_text(name)}</th>' for name in ("Source", *outcome.targets))
    unchecked = dict.fromkeys(what for report in outcome.reports for what in report.unchecked)
    lines = [
        '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>enginecheck: {_text(wording.tally(outcome))}</title><style>{style}</style>",
        "<noscript><style>form { display: none } #matrix .details { display: flex !important }</style></noscript>",
        "</head><body>",
        *_header(outcome),
        _form(outcome, tags) if len(outcome.reports) > 1 else "",
        f'<table id="matrix"><thead><tr>{headings}</tr></thead>',
        *rows,
        '</table><p id="nothing" hidden>No source matches these filters.</p>',
        _table(gating.GONE, gating.gone_table(outcome)),
        *(
            _table(
                f"What {target} lacks, by the checkpoints that each would unlock", wording.gap_table(outcome, target)
            )
            for target in (outcome.targets if len(outcome.rows) > 1 else ())
        ),
        "<footer>",
        _tag("p", unchecked and f"Not checked: {'; '.join(unchecked)}."),
        f"<p>enginecheck {__version__}</p></footer><script>{script}</script></body></html>",
    ]
    return "\n".join(filter(None, lines)) + "\n"


def _text(text: str) -> str:
    """Every string that is not this module's own goes through here."""
    return without_commands(escape(visible(text)), "&#35;", "&#58;")


def _tag(name: str, text: object, kind: str = "") -> str:
    """An element that holds only text; nothing if there is none."""
    attribute = f' class="{kind}"' if kind else ""
    return f"<{name}{attribute}>{_text(str(text))}</{name}>" if text else ""


def _verdict(status: str) -> str:
    return _tag("b", status, _CLASSES[status[0]])


def _header(outcome: Outcome) -> Iterator[str]:
    counts = Counter(wording.status(outcome, report) for report in outcome.reports)
    sources, targets = counted(len(outcome.rows), "source"), counted(len(outcome.targets), "target")
    yield f'<header><h1>enginecheck: {sources} on {targets}</h1><p class="tally">'
    yield from (_verdict(f"{status[0]} {count:,} {status[2:]}") for status, count in counts.most_common())
    yield "</p>"
    yield from (_tag("p", sentence) for sentence in gating.summary(outcome))
    yield "</header>"


def _form(outcome: Outcome, tags: _Tags) -> str:
    fields = [
        '<label class="search">Search<input type="search" id="search" placeholder="name, family or reason"></label>'
    ]
    if len(outcome.targets) > 1:
        fields.append(_select("Target", 'id="target"', enumerate(outcome.targets)))
    for name in _FILTERS:
        if choices := [(number, choice) for (kind, choice), number in sorted(tags.items()) if kind == name]:
            fields.append(_select(name, 'class="filter"', choices))
    return f'<form>{"".join(fields)}<button type="reset">Clear</button><output id="count"></output></form>'


def _select(label: str, attribute: str, choices: Iterable[tuple[int, str]]) -> str:
    options = "".join(f'<option value="{number}">{_text(choice)}</option>' for number, choice in choices)
    return f'<label>{label}<select {attribute}><option value="">any</option>{options}</select></label>'


def _row(outcome: Outcome, row: Sequence[Report], tags: _Tags) -> str:
    first, is_open = row[0], len(outcome.rows) == 1
    facts = [*wording.facts(first.model), *([f"adapter of {first.adapter_base}"] if first.adapter_base else [])]
    name = f'<button aria-expanded="{str(is_open).lower()}">{_text(first.source)}</button>'
    cells = "".join(
        _cell(outcome, report, target, tags) for target, report in zip(outcome.targets, outcome.cells(row), strict=True)
    )
    details = "".join(_details(outcome, report) for report in row)
    return (
        f'<tbody><tr><th scope="row">{name}{_tag("small", " · ".join(facts))}</th>{cells}</tr>'
        f'<tr class="details"{" hidden" * (not is_open)}><td colspan="{len(outcome.targets) + 1}">{details}</td></tr>'
        "</tbody>"
    )


def _cell(outcome: Outcome, report: Report | None, target: str, tags: _Tags) -> str:
    if report is None:
        return f'<td data-target="{_text(target)}">{NOT_ASKED}</td>'
    status, found, memory = wording.status(outcome, report), reasons(outcome, report), report.memory
    choices = [
        ("Verdict", status[2:]),
        *(("Cause", CAUSES[each.cause]) for each in report.refusals),
        *(("Code", each.code) for each in found if each.code),
        *(("Gate", each.standing) for each in found if each.standing),
        *([("Gate", "passes" if outcome.passed(report) else "fails")] if outcome.is_gated else []),
        *([("Memory", "over the limit" if memory.total > memory.limit else "fits")] if memory and memory.limit else []),
    ]
    numbers = " ".join(str(tags.setdefault(choice, len(tags))) for choice in dict.fromkeys(choices))
    said = [_tag("p", each._replace(message=shown(each.message, 160))) for each in found[:2]]
    return (
        f'<td data-target="{_text(target)}" data-tags="{numbers}"><div>{_verdict(status)}'
        f"{_bar(memory) if memory else ''}{''.join(said)}{_tag('small', and_more('', len(found) - 2))}</div></td>"
    )


def _bar(memory: Memory) -> str:
    if not memory.limit:
        return _tag("small", in_bytes(memory.total))
    share = memory.total / memory.limit
    limit = in_bytes(memory.limit)
    words = f"{in_bytes(memory.total).removesuffix(' ' + limit.split()[1])} of {limit}"  # one unit is said once
    # Past the limit the bar is the whole need, and its red end the excess.
    kind, width = ("bar over", 1 / share) if share > 1 else ("bar", share)
    return (
        f'<div class="{kind}" role="img" aria-label="{share:.0%} of the memory limit">'
        f'<i style="width:{width:.1%}"></i></div>{_tag("small", words)}'
    )


def _details(outcome: Outcome, report: Report) -> str:
    parts = [f"<h3>{_text(report.target)} {_verdict(wording.status(outcome, report))}</h3>"]
    if report.error is not None:
        parts += [_tag("p", line) for line in report.error.split("\n")] + [_tag("code", report.error_code)]
    parts.append(_tag("p", wording.cannot_judge(report) and wording.CANNOT_JUDGE))
    said: set[str] = set()
    for group in wording.abridged(wording.grouped(report, outcome)):
        about = [group.where, group.key, group.code, CAUSES.get(group.cause, ""), group.standing]
        parts.append(_finding(group.kind, group.message, about, wording.unsaid(group.remedy, said)))
    for label, notices in (("Warning", report.warnings), ("Note", report.notes)):
        for each in notices:
            remedy = wording.unsaid(wording.warning_remedy(report, each), said) if label == "Warning" else []
            parts.append(_finding(label, each.message, [each.code, gating.standing(outcome, report, each)], remedy))
    parts += [_finding("Waived", str(each), [each.code], []) for each in report.waived]
    parts += [_tag("p", remark) for remark in gating.remarks(outcome, report)]
    parts.append(_tag("p", report.memory and f"Memory: {memory_in_words(report)}"))
    parts.append(_tag("p", report.evidence and f"Probed: {wording.evidence_in_words(report)}"))
    return f'<section data-column="{outcome.targets.index(report.target)}">{"".join(parts)}</section>'


def _finding(kind: str, message: str, about: Sequence[str], remedy: Sequence[str]) -> str:
    advice = re.sub("`([^`]+)`", r"<code>\1</code>", _text(" ".join(remedy)))
    return (
        f'<div class="finding"><p>{_tag("b", kind)} {_text(message)}</p>'
        f"{_tag('small', ' · '.join(filter(None, about)))}{advice and f'<p>{advice}</p>'}</div>"
    )


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    cells = ("".join(_tag("td" if place else "th", cell or " ") for cell in row) for place, row in enumerate(rows))
    return f'{_tag("h2", title)}<table class="plain">{"".join(f"<tr>{row}</tr>" for row in cells)}</table>'
