import json
import re

import pytest
from markdown_it import MarkdownIt

import enginecheck
from enginecheck.refusals import Attention, Format, Limit, Model, Notice, Report, Shape, UnreadTensor
from enginecheck.refusals.formats import FORMATS, Outcome, render
from tests.cli.documents import ours, valid_json, valid_junit, valid_sarif
from tests.support import MODELS

HOSTILE = [
    "[bold red]x[/] [/nothing] :smile: {0}",
    "\x1b[2J\x9b1m\x07\x00\x7f\r\n::error::x\u2028\u202e\ud800\uffff",
    "::stop-commands::x " * 9 + "##[error]x ##vso[task.complete]x",
    "a|b\\|`c` ``<img src=x>]]></testcase>&amp; ![x](http://x.invalid) @name **b**",
]


def reports_holding(text):
    model = Model(text, "gguf", 9, 9, {text: 9}, text, 2)
    refusals = Attention(0, text, key=text + "k"), Format(text, text), Shape(text, (1,), (2,)), Limit(text, 1, 2)
    notices = (Notice("file.ignored", text, text),)
    full = Report(text, text, refusals, notices, notices, None, model, (text,), (UnreadTensor(text), *notices))
    return [full, Report(text, text, error=text)]


@pytest.mark.parametrize("text", HOSTILE, ids=["markup", "controls", "commands", "markdown"])
@pytest.mark.parametrize("count", [1, 2])
def test_text_from_a_checkpoint_stays_text(text, count):
    documents = {name: render(name, Outcome(reports_holding(text)[:count])) for name in FORMATS}
    for document in documents.values():
        assert document.replace("\n", "").isprintable()
        assert not re.search(r"(?m)^\s*::|##(vso)?\[", document)
    data = valid_json(documents["json"])
    json.dumps(data, ensure_ascii=False).encode()  # raises on a lone surrogate
    assert data.get("reports", [data])[0]["source"] == text.replace("\ud800", r"\ud800")
    assert len(valid_junit(documents["junit"]).findall(".//testcase")) == count
    for result in valid_sarif(documents["sarif"])["results"]:
        assert re.fullmatch(r"[\w%/.~:-]+", result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"])

    def structure(markdown):
        return re.findall(r"</?\w+", MarkdownIt("commonmark").enable("table").render(markdown))

    assert structure(documents["markdown"]) == structure(render("markdown", Outcome(reports_holding("tame")[:count])))


def test_a_flood_of_refusals_is_abridged_for_people_only():
    outcome = Outcome([Report("s", "t", tuple(UnreadTensor(f"tensor{number}") for number in range(100)))])
    assert "and 60 more" in render("text", outcome)
    assert len(valid_json(render("json", outcome))["refusals"]) == 100


def test_the_schema_takes_the_librarys_reports_and_no_contradiction():
    report = enginecheck.check(MODELS / "gemma2", "minimal", memory="1GiB").to_dict()
    assert ours().is_valid(report)
    assert not ours().is_valid(report | {"verdict": "admitted"})
    assert not ours().is_valid(report | {"refusals": [report["refusals"][0] | {"kind": "Shape"}]})


def test_sarif_keeps_to_the_rules_of_code_scanning():
    sources = ["https://host.invalid:8/a b/m.gguf", "hf://org/name@v1", "ollama://name:tag", "org/name:Q4_K_M"]
    reports = [Report(source, "t", (UnreadTensor("x"),), waived=(UnreadTensor("y"),)) for source in sources]
    run = valid_sarif(render("sarif", Outcome([*reports, Report("absent", "t", error="no such file")])))
    assert run["invocations"] == [{"executionSuccessful": True, "exitCode": 2}]
    assert [each["locations"] for each in run["results"]] == [
        [{"physicalLocation": {"artifactLocation": {"uri": uri}}}]
        for uri in (
            *("https/host.invalid%3A8/a%20b/m.gguf", "hf/org/name%40v1", "ollama/name%3Atag", "org/name%3AQ4_K_M"),
            "absent",
        )
    ]
    assert [each["properties"]["source"] for each in run["results"]] == [*sources, "absent"]
    assert len({each["partialFingerprints"]["primaryLocationLineHash"] for each in run["results"]}) == 5
    assert not any("suppressions" in each for each in run["results"])
    assert run["properties"]["verdicts"][0]["waived"] == [{"code": "tensor.unread", "message": "UnreadTensor: y"}]
