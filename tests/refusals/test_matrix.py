"""The matrix with its reasons: in a terminal, in Markdown and as a page."""

import base64
import hashlib
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from enginecheck.refusals import MissingTensor, Notice, Program, Report, UnreadTensor
from enginecheck.refusals.formats import Outcome, matrix, render
from enginecheck.refusals.formats.page import Page
from enginecheck.refusals.formats.reasons import reasons
from enginecheck.refusals.gate import Gate, Policy
from enginecheck.refusals.report import Memory
from tests.refusals.test_formats import HOSTILE, reports_holding

UNKNOWN = Program("no family", code="program.unknown-family")
TARGETS = ("builtin", "llama.cpp", "minimal", "mlx", "ollama", "transformers-4", "vllm")


def drawn(reports, width=80):
    matrix.lay_out(Outcome(reports), page := Page(width))
    return str(page).splitlines()


def words(lines):
    return [" ".join(line.split()) for line in lines]


class Parsed(HTMLParser):
    def __init__(self, reports, **options):
        super().__init__()
        self.elements, self.text = [], ""
        self.source = render("html", Outcome(reports, **options))
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def values(self, name):
        return [attributes[name] for _, attributes in self.elements if name in attributes]


def test_what_fails_comes_first_and_alike_findings_are_counted():
    refusals = (UNKNOWN, MissingTensor("a"), MissingTensor("b"))
    report = Report("s", "t", refusals, (Notice("w.x", "odd"),), waived=(Notice("w.y", "meant"),))
    missing, rest = "MissingTensor: a and 1 more like it", ["warning: odd", "waived: meant"]
    assert list(map(str, reasons(Outcome([report]), report))) == [missing, "no family", *rest]
    gated = Outcome([report], gate=Gate(Policy(fail_on=("unknown",))))
    assert list(map(str, reasons(gated, report))) == ["no family", f"{missing} (not failing)", *rest]


def test_one_source_has_a_line_for_each_target():
    fits = Report("s", "a", memory=Memory(1 << 30, 0, 0, 8, limit=4 << 30))
    assert words(drawn([fits, Report("s", "b", (UNKNOWN,)), Report("s", "c", (UNKNOWN,))]))[2:] == [
        "a ✓ admitted takes 1.00 GiB of 4.00 GiB",
        "b ? cannot judge no family",
        "c ? cannot judge as above",
    ]


def test_a_cell_has_its_code_where_there_is_room():
    reports = [Report("one", "a"), Report("one", "b", (MissingTensor("x"), UNKNOWN)), Report("two", "b")]
    assert words(drawn(reports)) == ["a b source", "✓ admitted ✗ refused · tensor.missing +1 one", "– ✓ admitted two"]


def test_a_part_that_was_not_checked_shows_beside_admitted():
    reports = [Report("one", "t", unchecked_parts=("vision tower",)), Report("two", "t")]
    assert words(drawn(reports))[1] == "✓ admitted · vision tower not checked one"
    for format in ("markdown", "html"):
        assert re.search(r"✓ admitted(<br>`|</b><p>)vision tower not checked", render(format, Outcome(reports)))


def test_many_targets_get_a_key_and_fit_80_columns():
    lines = drawn([Report(source, target, (MissingTensor(source),)) for source in ("x", "y") for target in TARGETS])
    assert max(map(len, lines)) <= 80
    assert words(lines)[1:] == [
        *("✗ 1 " * 7 + "x", "✗ 2 " * 7 + "y", "", "✗ refused"),
        *("1 MissingTensor: x [tensor.missing]", "2 MissingTensor: y [tensor.missing]"),
    ]


def test_a_long_key_has_an_entry_for_each_code():
    lines = drawn([Report(f"s{n}", target, (MissingTensor(f"t{n}"),)) for n in range(50) for target in TARGETS])
    assert words(lines)[-2:] == ["✗ refused", "1 for example, MissingTensor: t0 [tensor.missing]"]


def test_markdown_has_the_reason_in_the_cell_and_is_short_for_many():
    reports = [Report(f"s{n}", "t", (MissingTensor("x"), UNKNOWN) * (n == 500)) for n in range(1000)]
    document = render("markdown", Outcome(reports))
    assert "| `s500` | ✗ refused<br>`MissingTensor: x`<br>and 1 more |" in document
    assert re.findall(r"### . (.*)", document) == ["refused: `s500` on `t`"]
    assert "the other 999 reports" in document


@pytest.mark.parametrize("text", [*HOSTILE, '"></td></script><img src=x onerror=alert(1)>'])
def test_text_from_a_checkpoint_makes_no_markup(text):
    def structure(reports):
        return [(tag, list(attributes)) for tag, attributes in Parsed(reports).elements if tag != "code"]

    assert structure(reports_holding(text)) == structure(reports_holding("tame" + "\nx" * text.count("\n")))


def test_the_page_loads_nothing_and_allows_its_own_script():
    page = Parsed([Report("https://example.org/<m>", "t", (UnreadTensor("a&b"),)), Report("s", "t")])
    assert not page.values("src") + page.values("href")
    assert not re.search(r"url\(|@import", page.source)
    assert "https://example.org/<m>" in page.text and "a&b" in page.text
    script = re.search(r"(?s)<script>(.*)</script>", page.source)[1]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'" in page.values("content")


def test_a_bar_shows_memory_against_the_limit():
    memory = Memory(2 << 30, 1 << 30, 0, 8)
    limits = {"fits": 12 << 30, "over": 2 << 30, "none": None}
    page = Parsed([Report(name, "t", memory=replace(memory, limit=limit)) for name, limit in limits.items()])
    assert page.values("style") == ["width:25.0%", "width:66.7%"]
    assert page.values("aria-label") == ["25% of the memory limit", "150% of the memory limit"]
    assert "3.00 of 12.00 GiB" in page.text


def test_each_filter_picks_its_cells():
    reports = [Report("good", "t"), Report("broken", "t", (MissingTensor("x"),)), Report("odd", "t", (UNKNOWN,))]
    page = Parsed(reports, gate=Gate(Policy(fail_on=("checkpoint",))))
    cells = dict(zip(("good", "broken", "odd"), page.values("data-tags"), strict=True))
    choices = re.findall(r'<option value="(\d+)">([^<]*)', page.source)
    assert {choice: [name for name in cells if number in cells[name].split()] for number, choice in choices} == {
        **{"admitted": ["good"], "passes": ["good", "odd"]},
        **{name: ["broken"] for name in ("refused", "a fault of the checkpoint", "tensor.missing", "fails")},
        **{name: ["odd"] for name in ("refused, not failing", "enginecheck cannot tell", UNKNOWN.code, "not failing")},
    }
