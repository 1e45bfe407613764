"""Reports as SARIF 2.1.0, for code scanning."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from enginecheck.refusals.catalogue import Entry, catalogue
from enginecheck.refusals.formats import wording
from enginecheck.refusals.formats.json_report import dumps
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.report import CheckpointError, Notice, Report
from enginecheck.refusals.words import visible
from enginecheck.version import __version__

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_UNREADABLE = Entry("unreadable", "", CheckpointError.__doc__ or "", "Read the message; it names the cause.")


def render(outcome: Outcome) -> str:
    """One run, with a result for each finding. A waived one is marked as suppressed."""
    results = [result for report in outcome.reports for result in _results(outcome, report)]
    codes = sorted({result["ruleId"] for result in results})
    verdicts = [
        {"source": each.source, "target": each.target, "verdict": each.verdict, "unchecked": each.unchecked}
        for each in outcome.reports
    ]
    run = {
        "tool": {"driver": {"name": "enginecheck", "version": __version__, "rules": list(map(_rule, codes))}},
        "invocations": [{"executionSuccessful": outcome.verdict != "unreadable", "exitCode": outcome.exit_code}],
        "results": [result | {"ruleIndex": codes.index(result["ruleId"])} for result in results],
        "properties": {"strict": outcome.strict, "passed": outcome.exit_code == 0, "verdicts": verdicts},
    }
    return dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})


def _results(outcome: Outcome, report: Report) -> Iterator[dict[str, Any]]:
    if report.error is not None:
        yield _result(report, _UNREADABLE.code, "error", report.error)
    for group in wording.grouped(report):
        result = _result(report, group.code, "error", f"{group.kind}: {group}")
        result["properties"] |= {"kind": group.kind, "layers": group.layers}
        yield result
    level, suffix = ("error", " (a warning, on which --strict fails)") if outcome.strict else ("warning", "")
    for warning in report.warnings:
        yield _result(report, warning.code, level, warning.message + suffix)
    for note in report.notes:
        yield _result(report, note.code, "note", note.message)
    for waived in report.waived:
        result = _result(report, waived.code, "warning" if isinstance(waived, Notice) else "error", str(waived))
        yield result | {"suppressions": [{"kind": "external", "justification": "waived with --ignore"}]}


def _result(report: Report, code: str, level: str, message: str) -> dict[str, Any]:
    # In a SARIF message, square brackets can make a link and braces a placeholder.
    text = re.sub(r"[\\\[\]]", r"\\\g<0>", visible(f"{message} (target {report.target})"))
    identity = ascii((report.source, report.target, code, message))
    return {
        "ruleId": code,
        "level": level,
        "message": {"text": re.sub("[{}]", r"\g<0>\g<0>", text)},
        "locations": [
            {"physicalLocation": {"artifactLocation": {"uri": _uri(report.source)}, "region": {"startLine": 1}}}
        ],
        "partialFingerprints": {"enginecheck/v1": hashlib.sha256(identity.encode()).hexdigest()},
        "properties": {"target": report.target},
    }


def _rule(code: str) -> dict[str, Any]:
    entry = _UNREADABLE if code == _UNREADABLE.code else catalogue()[code]
    return {
        "id": code,
        "shortDescription": {"text": f"{entry.kind} {code}".strip()},
        "fullDescription": {"text": entry.meaning},
        "help": {"text": entry.remedy or entry.meaning},
        "defaultConfiguration": {"level": entry.kind if entry.kind in ("warning", "note") else "error"},
    }


def _uri(source: str) -> str:
    """Code scanning finds a file by its path from the repository's root, which is where a job runs."""
    source = source.encode(errors="backslashreplace").decode()
    if re.match(r"https?://", source):
        return quote(source, safe="/:%[]")
    if address := re.match(r"(?s)(hf|ollama)://(.*)", source):
        return f"{address[1]}:{quote(address[2], safe='/:@')}"
    path = Path(os.path.abspath(source))
    return quote(path.relative_to(Path.cwd()).as_posix()) if path.is_relative_to(Path.cwd()) else path.as_uri()
