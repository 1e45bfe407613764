"""The catalogue, the source and docs/refusals.md agree."""

import ast
import re
from functools import cache
from pathlib import Path

import enginecheck
from enginecheck.refusals.catalogue import catalogue, table
from enginecheck.refusals.formats.manual import COMMAND, MEANINGS, general_remedy
from enginecheck.refusals.kinds import KINDS

PACKAGE = Path(enginecheck.__file__).parent
RAISERS = {"warn": "warning", "note": "note"} | {name: name for name in KINDS}


def strings(node):
    if isinstance(node, ast.IfExp):
        return strings(node.body) + strings(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []


@cache
def nodes():
    return [node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]


def test_each_code_in_the_source_is_in_the_catalogue_with_its_kind():
    uses = [(kind.default_code, name) for name, kind in KINDS.items()]
    for call in (node for node in nodes() if isinstance(node, ast.Call)):
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        given = [each.value for each in call.keywords if each.arg == "code"]
        given += call.args[:1] if name in ("warn", "note", "Need", "in_layer", "Notice") else []
        given += call.args[1:2] if name == "Mismatch" else []
        uses += [
            (code, RAISERS.get(name)) for node in given for code in strings(node) if re.fullmatch(r"\S+\.\S+", code)
        ]
    assert len(uses) > 100
    known = catalogue()
    assert [(code, kind) for code, kind in uses if code not in known or kind not in (None, known[code].kind)] == []


def test_each_code_in_the_catalogue_is_in_the_source():
    written = {text for node in nodes() for text in strings(node)}
    # Some are put together, as in f"rope.{scaling}". Then the second part must be there as well.
    starts = {
        text for node in nodes() if isinstance(node, ast.JoinedStr) and node.values for text in strings(node.values[0])
    }
    ends = {text.replace("_", "-") for text in written}

    def is_used(code):
        start, _, end = code.partition(".")
        return code in written or (f"{start}." in starts and end in ends)

    assert [code for code in catalogue() if not is_used(code)] == []


def test_entries_are_whole_and_unique():
    names = [path.stem for path in (PACKAGE / "refusals" / "codes").glob("*.toml")]
    assert sum(len(table(name)) for name in names) == len(catalogue())
    entries = catalogue().values()
    assert [
        each.code for each in entries if each.kind not in MEANINGS or not (general_remedy(each) or each.kind == "note")
    ] == []


def test_the_manual_is_current(cli):
    committed = (Path(__file__).parents[2] / "docs" / "refusals.md").read_text("utf-8")
    is_current = cli("explain", "--format", "markdown").out == committed
    assert is_current, f"docs/refusals.md is out of date. Run: {COMMAND}"
