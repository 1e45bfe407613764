"""A program that was written against a release keeps working. Things may be added; none may go or change."""

import json
from pathlib import Path

import pytest

from tests.released import interface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/interface.json"))
# A corrected wrong result is no break. These warnings admitted a checkpoint that the reference computes differently.
CORRECTED = {"file.adapter-beside": "Program"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def released(request):
    return json.loads((request.param / "interface.json").read_text())


def broken_calls(old, new):
    """How a call that fitted the parameters `old` can fail to mean the same under `new`."""
    old, new = ([(*each.split(" ", 2), None)[:3] for each in listed] for listed in (old, new))
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} has gone"
        elif kind != "keyword_only" and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in (None, now[name][2]):
            yield f"{name} has another default"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("var_"):
            yield f"{name} is new and required"


def broken_members(old, new):
    for name, parameters in old.items():
        if name not in new:
            yield f"{name} has gone"
        elif (parameters is None) != (new[name] is None):
            yield f"{name} has changed between a method and an attribute"
        elif parameters is not None:
            yield from (f"{name}: {fault}" for fault in broken_calls(parameters, new[name]))


def broken_name(old, new):
    yield from broken_calls(old.get("parameters", []), new.get("parameters", []) if "parameters" in old else [])
    yield from broken_members(old.get("members", {}), new.get("members", {}))
    yield from (f"it is no {base}" for base in old.get("bases", ()) if base not in new["bases"])
    if new.get("match", [])[: len(old.get("match", []))] != old.get("match", []):
        yield "its fields match in another order"


def test_the_first_release_is_held():
    assert "fa93ece" in [path.name for path in RELEASES]


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        (["a positional_or_keyword", "b positional_or_keyword 1", "c keyword_only None"], []),
        (["a positional_or_keyword"], ["b has gone"]),
        (["a positional_or_keyword", "b keyword_only 1"], ["b has moved"]),
        (["a positional_or_keyword", "b positional_or_keyword 2"], ["b has another default"]),
        (["a positional_or_keyword", "b positional_or_keyword 1", "c keyword_only"], ["c is new and required"]),
    ],
)
def test_a_changed_signature_is_noticed(new, faults):
    assert list(broken_calls(["a positional_or_keyword", "b positional_or_keyword 1"], new)) == faults


def test_names_and_signatures(released):
    now = interface.names()
    assert released["names"].keys() - now.keys() == set()
    assert [(name, fault) for name, old in released["names"].items() for fault in broken_name(old, now[name])] == []


def test_the_attributes_of_results(released, tmp_path):
    now = interface.results(tmp_path)
    assert [(name, each) for name, old in released["results"].items() for each in broken_members(old, now[name])] == []


def test_flags(released):
    now = interface.flags()
    assert {command: {flag: now[command].get(flag) for flag in old} for command, old in released["flags"].items()} == (
        released["flags"]
    )


def test_codes(released):
    now = interface.codes()
    assert {code: now.get(code) for code in released["codes"]} == released["codes"] | CORRECTED


def test_exit_codes_and_the_keys_of_json(released, tmp_path):
    now = interface.documents(tmp_path)
    for name, old in released["json"].items():
        assert (name, now[name]["exit"], set(old["keys"]) - set(now[name]["keys"])) == (name, old["exit"], set())
