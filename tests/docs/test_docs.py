"""The manual agrees with the product."""

import re
import shlex
from pathlib import Path

import pytest

import enginecheck
from enginecheck.cli import invoke
from tests.docs import families

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
USER_PAGES = sorted((ROOT / "docs").glob("*.md"))
MANUAL = [*USER_PAGES, *sorted((ROOT / "docs" / "dev").glob("*.md"))]
PAGES = [README, *MANUAL, *sorted((ROOT / "fixtures").glob("*/README.md"))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def name(page):
    return page.relative_to(ROOT).as_posix()


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.S | re.M)


def without_blocks(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.S)


def anchors(page):
    """The anchors that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", without_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_broken(link, page):
    path, _, anchor = link.partition("#")
    linked = page.parent / path if path else page
    return not linked.exists() or bool(anchor and anchor not in anchors(linked))


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A working directory with the fixtures, in which an example may write."""
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    monkeypatch.chdir(tmp_path)


def test_the_users_manual_stays_short():
    assert len(USER_PAGES) <= 12
    assert sum(len(read(page).split()) for page in USER_PAGES if page.name != "refusals.md") <= 15_000


def test_the_pages_of_families_are_current():
    for page, text in families.pages().items():
        assert read(page) == text, "run: python -m tests.docs.families"


@pytest.mark.parametrize(
    ("page", "outputs"),
    [
        ("docs/library.md", ["needs a sliding window of 7, because of sliding_window", "gated FFN of 16, silu"]),
        ("docs/fixing.md", ["True ['fix.split', 'fix.split', 'fix.family']"]),
    ],
)
def test_the_python_examples_run(page, outputs, clone, capsys):
    exec("\n".join(examples(page, "python")), {})
    printed = capsys.readouterr().out
    assert [output for output in outputs if output not in printed] == []


@pytest.mark.parametrize(
    "block", [pytest.param(block, id=name(page)) for page in PAGES for block in examples(page, "console")]
)
def test_shown_output_is_real(block, clone, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    command, _, shown = block.partition("\n")
    assert command.startswith("$ enginecheck ")
    invoke(shlex.split(command)[2:])
    printed = capsys.readouterr().out
    assert re.fullmatch(".*".join(map(re.escape, shown.split("…"))), printed, re.S), printed


def test_the_example_target_loads(tmp_path):
    (tmp_path / "target.toml").write_text(examples("docs/targets.md", "toml")[0])
    assert enginecheck.load_target(tmp_path / "target.toml").limits["memory"] == 24 << 30


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", re.sub(r"`[^`\n]*`", "", without_blocks(page)))
    assert [link for link in links if is_broken(link, page)] == []


def test_the_readme_lists_every_page():
    assert [name(page) for page in MANUAL if f"({name(page)})" not in read(README)] == []


def test_every_public_name_imports():
    assert [name for name in enginecheck.__all__ if getattr(enginecheck, name).__name__ != name] == []
