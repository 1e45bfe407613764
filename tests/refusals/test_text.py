"""The layout of a report in a terminal."""

import re

import pytest

import enginecheck
from enginecheck.refusals import MissingTensor, Program, Report
from enginecheck.refusals.formats import FORMATS, Outcome, render, text
from enginecheck.refusals.formats.page import Page
from tests.support import MODELS


def laid_out(reports, width=80):
    return str(text.lay_out(Outcome(reports), Page(width)))


@pytest.fixture(autouse=True)
def among_the_fixtures(monkeypatch):
    monkeypatch.chdir(MODELS)


@pytest.mark.parametrize("width", [80, 120])
def test_a_refusal_is_one_block_with_its_own_remedy(width):
    out = laid_out([enginecheck.check("gemma2", "minimal")], width)
    blocks = {found[1]: block for block in out.split("\n\n") if (found := re.search(r"\n    code +(\S+)", block))}
    assert len(blocks) == 6
    assert blocks["attention.sliding-window"].splitlines()[:3] == [
        "  Attention  a sliding window of 7",
        "    where    layer 0 · sliding_window",
        "    code     attention.sliding-window · a limit of the target",
    ]
    # A unit's one line lists all that it lacks, and stands in the unit's first block.
    assert [code for code, block in blocks.items() if f'"{code.partition(".")[2]}"' not in block] == [
        "attention.softcap"
    ]
    assert '"softcap"' in blocks["attention.sliding-window"]
    assert "`enginecheck fix gemma2 -t minimal --context 7 -o fixed`" in blocks["attention.sliding-window"]
    assert max(map(len, out.splitlines())) <= width


@pytest.mark.parametrize("format", ["text", "markdown"])
def test_a_remedy_is_printed_once_in_a_run(format):
    reports = enginecheck.check_many(["mistral", "gemma2", "mistral/model.safetensors"], "minimal")
    words = " ".join(render(format, Outcome(reports)).split())
    assert words.count('"sliding-window", "qk-norm"') == words.count("must list only what its engine computes") == 1


@pytest.mark.parametrize("width", range(40, 80, 7))
def test_the_headline_breaks_between_phrases(width):
    headline = laid_out([enginecheck.check("gemma2", "minimal")], width).split("\n\n")[0].removeprefix("✗ refused")
    assert "\n" in headline or width > 70
    parts = [part.strip() for part in re.split("[·\n]", headline)]
    assert parts == ["gemma2", "gemma2", "22.6 K parameters", "BF16", "target minimal"]


def test_refusals_with_one_code_and_remedy_share_a_block():
    lines = laid_out([Report("s", "t", (MissingTensor("a"), MissingTensor("b")))]).splitlines()
    assert [line.split()[0] for line in lines[2:6]] == ["MissingTensor", "b", "code", "remedy"]


@pytest.mark.parametrize("format", [name for name in FORMATS if name not in ("json", "sarif")])
def test_what_cannot_be_judged_is_not_called_bad(format):
    unknown = Program("no family", code="program.unknown-family")
    alone, beside = (Report("s", "t", refusals) for refusals in ((unknown,), (unknown, MissingTensor("a"))))
    assert "enginecheck cannot judge this model" in render(format, Outcome([alone]))
    assert "cannot judge" not in render(format, Outcome([beside]))
    assert (alone.verdict, Outcome([alone]).exit_code) == ("refused", 1)
