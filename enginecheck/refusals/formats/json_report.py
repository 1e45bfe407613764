"""Reports as JSON. `report.schema.json` describes it."""

import json
from typing import Any

from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.formats.outcome import Outcome
from enginecheck.refusals.report import SCHEMA


def render(outcome: Outcome) -> str:
    """One report's own object, or one object that holds several."""
    reports = [each.to_dict() | {"strict": outcome.strict, "passed": outcome.passed(each)} for each in outcome.reports]
    if len(reports) == 1:
        return dumps(reports[0])
    return dumps(
        {
            "schema": SCHEMA,
            "verdict": outcome.verdict,
            "strict": outcome.strict,
            "passed": outcome.exit_code == 0,
            "reports": reports,
            "missing_features": {name: [gap._asdict() for gap in outcome.gaps(name)] for name in outcome.targets},
        }
    )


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
