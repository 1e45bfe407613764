"""Reports as JSON. `report.schema.json` describes it."""

import json
from typing import Any

from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.report import SCHEMA, Report


def render(outcome: Outcome) -> str:
    """One report's own object, or one object that holds several."""
    reports = [_report(outcome, each) for each in outcome.reports]
    if outcome.is_single:
        return dumps(reports[0] | about_run(outcome))
    return dumps(
        {
            "schema": SCHEMA,
            "verdict": outcome.verdict,
            "strict": outcome.strict,
            "passed": outcome.exit_code == 0,
            **about_run(outcome),
            "reports": reports,
            "missing_features": {name: [gap._asdict() for gap in outcome.gaps(name)] for name in outcome.targets},
        }
    )


def about_run(outcome: Outcome) -> dict[str, Any]:
    """What the gate adds for the whole run. A key is there only if it has something to say."""
    gate, fields = outcome.gate, dict[str, Any]()
    if gate.root is not None:
        fields |= {"root": gate.root, "passed_over": [each._asdict() for each in gate.passed_over]}
    if gate.baseline:
        fields["baseline"] = {
            "file": gate.baseline.file,
            "moved_from": gate.baseline.moved_from,
            "gone": [each._asdict() for each in gate.baseline.gone],
            "not_checked": gate.baseline.not_checked,
        }
    unmatched = {"unmatched_ignores": gate.unmatched_ignores, "unmatched_globs": gate.unmatched_globs}
    return fields | {name: list(each) for name, each in unmatched.items() if each}


def about_report(outcome: Outcome, report: Report) -> dict[str, Any]:
    """What decides whether a report passes, and whether it does."""
    policy = outcome.policy(report)
    gated = {"fail_on": list(policy.fail_on), "raise": list(policy.raised)} if outcome.is_gated else {}
    return {"strict": policy.strict, **gated, "passed": outcome.passed(report)}


def _report(outcome: Outcome, report: Report) -> dict[str, Any]:
    document = report.to_dict()
    for name in ("refusals", "warnings", "notes") if outcome.is_gated else ():
        for finding, fields in zip(getattr(report, name), document[name], strict=True):
            fields["fails"] = outcome.fails(report, finding)
            if outcome.gate.baseline:
                fields["known"] = outcome.is_known(report, finding)
    return document | about_report(outcome, report)


def dumps(document: object) -> str:
    """Strict JSON in ASCII, which any reader takes and any terminal shows."""
    text = json.dumps(_well_formed(document), indent=2, allow_nan=False).replace("\x7f", r"\u007f")
    return without_commands(text, r"\u0023") + "\n"


def _well_formed(value: Any) -> Any:
    """Many JSON readers reject a lone surrogate, which is how Python holds a file name that is not UTF-8."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_well_formed(key): _well_formed(each) for key, each in value.items()}
    return list(map(_well_formed, value)) if isinstance(value, list | tuple) else value
