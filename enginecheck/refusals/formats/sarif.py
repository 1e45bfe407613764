"""Reports as SARIF 2.1.0, within the narrower rules of GitHub's code scanning."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from enginecheck.refusals.catalogue import Entry, catalogue
from enginecheck.refusals.formats import gating, wording
from enginecheck.refusals.formats.json_report import about_report, about_run, dumps
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.report import CheckpointError, Report
from enginecheck.refusals.words import visible
from enginecheck.version import __version__

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_UNREADABLE = Entry("unreadable", "", CheckpointError.__doc__ or "", "Read the message; it names the cause.")


def render(outcome: Outcome) -> str:
    """One run, with a result for each finding, which is an error if it fails.

    Code scanning ignores `suppressions` and `baselineState`, so a waiver or a finding that has gone is no result.
    """
    results = [result for report in outcome.reports for result in _results(outcome, report)]
    codes = sorted({result["ruleId"] for result in results})
    verdicts = [_verdict(each) | about_report(outcome, each) for each in outcome.reports]
    passed = {"strict": outcome.strict, "passed": outcome.exit_code == 0}
    run = {
        "tool": {"driver": {"name": "enginecheck", "version": __version__, "rules": list(map(_rule, codes))}},
        # An unreadable source is a result. Code scanning rejects the whole upload of a run that did not succeed.
        "invocations": [{"executionSuccessful": True, "exitCode": outcome.exit_code}],
        "results": [result | {"ruleIndex": codes.index(result["ruleId"])} for result in results],
        "properties": {**passed, **about_run(outcome), "verdicts": verdicts},
    }
    return dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]})


def _verdict(report: Report) -> dict[str, Any]:
    fields = {name: getattr(report, name) for name in ("source", "target", "verdict", "unchecked", "unchecked_parts")}
    if report.evidence:
        fields["evidence"] = report.evidence._asdict()
    return fields | {"waived": [{"code": each.code, "message": str(each)} for each in report.waived]}


def _results(outcome: Outcome, report: Report) -> Iterator[dict[str, Any]]:
    if report.error is not None:
        yield _result(report, _UNREADABLE.code, "error", report.error) | _state(outcome, False)
    for group in wording.grouped(report, outcome):
        level = "warning" if group.standing in (gating.KNOWN, gating.NOT_FAILING) else "error"
        result = _result(report, group.code, level, f"{group.kind}: {group}", group.standing)
        result |= _state(outcome, group.standing == gating.KNOWN)
        result["properties"] |= {
            "kind": group.kind,
            "layers": group.layers,
            "cause": group.cause,
            "remedy": group.remedy,
        }
        yield result
    for level, notices in (("warning", report.warnings), ("note", report.notes)):
        flag = "--strict" if level == "warning" and outcome.policy(report).strict else "--raise"
        for each in notices:
            message = each.message + f" (a {level}, on which {flag} fails)" * outcome.counts(report, each)
            standing = gating.standing(outcome, report, each)
            result = _result(report, each.code, "error" if outcome.fails(report, each) else level, message, standing)
            yield result | _state(outcome, outcome.is_known(report, each))


def _state(outcome: Outcome, known: bool) -> dict[str, str]:
    return {"baselineState": "unchanged" if known else "new"} if outcome.gate.baseline else {}


def _result(report: Report, code: str, level: str, message: str, standing: str = "") -> dict[str, Any]:
    about = f"target {report.target}" + f"; {standing}" * bool(standing)
    # In a SARIF message, square brackets can make a link and braces a placeholder.
    text = re.sub(r"[\\\[\]]", r"\\\g<0>", visible(f"{message} ({about})"))
    digest = hashlib.sha256(ascii((report.source, report.target, code, message)).encode()).hexdigest()
    return {
        "ruleId": code,
        "level": level,
        "message": {"text": re.sub("[{}]", r"\g<0>\g<0>", text)},
        # With a line number, upload-sarif would hash the whole checkpoint to make the second fingerprint.
        "locations": [{"physicalLocation": {"artifactLocation": {"uri": _uri(report.source)}}}],
        "partialFingerprints": {"enginecheck/v1": digest, "primaryLocationLineHash": digest},
        "properties": {"source": report.source, "target": report.target},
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
    """A path from the repository's root, which is where a job runs.

    Code scanning rejects every scheme but `file`, so the scheme of an address becomes a folder: `hf/org/name`.
    """
    source = source.encode(errors="backslashreplace").decode()
    if address := re.match(r"(?s)([A-Za-z][A-Za-z0-9+]+)://(.*)", source):
        return quote(f"{address[1].lower()}/{address[2]}")
    path = Path(os.path.abspath(source))
    return quote(path.relative_to(Path.cwd()).as_posix()) if path.is_relative_to(Path.cwd()) else path.as_uri()
