"""Writes the table in fixtures/conversions/README.md: python -m tests.runtimes.llamacpp.findings"""

from tests import support
from tests.runtimes.llamacpp import conversions

PAGE = conversions.FOLDER / "README.md"
MARK = "<!-- From here on, written by `python -m tests.runtimes.llamacpp.findings`. -->\n"


def _cause(line):
    """The one key that a mutant changes, or its type of rope."""
    edit = conversions.edit(line)
    for block in edit.values():
        if isinstance(block, dict) and (kind := block.get("rope_type", block.get("type"))):
            return f"{kind} rope"
    keys = [key for key in edit if key not in ("n_ctx", "rotary_pct")] or list(edit)
    return f"`{keys[0].rpartition('.')[2]}`" if len(keys) == 1 else None


def _row(name, lines):
    worst = {}
    drifts = [line for line in lines if "error" in line and not conversions.is_faithful(name, line)]
    for line in drifts:
        if cause := _cause(line):
            worst[cause] = max(worst.get(cause, 0), line["error"])
    causes = ", ".join(f"{cause} {error:g}" for cause, error in sorted(worst.items(), key=lambda item: -item[1]))
    failed = sum("failed" in line for line in lines)
    return [support.read_config(name)["model_type"], len(lines) - len(drifts) - failed, failed, len(drifts), causes]


def page():
    rows = [["family", "kept", "failed", "changed", "what changes it silently, with the largest error"], ["---"] * 5]
    rows += [_row(name, lines) for name in conversions.names() if len(lines := conversions.lines(name)) > 2]
    table = "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + "\n" + table


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
