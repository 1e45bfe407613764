"""The manual agrees with the product."""

import re
from pathlib import Path

import pytest

import enginecheck
from tests.docs import families

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)


def test_the_page_of_families_is_current():
    assert families.PAGE.read_text(encoding="utf-8") == families.page(), "run: python -m tests.docs.families"


def test_the_library_examples_run(monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    exec("\n".join(examples("docs/library.md", "python") + examples("docs/vision.md", "python")), {})
    printed = capsys.readouterr().out
    assert "needs a sliding window of 7, because of sliding_window" in printed
    assert "gated FFN of 16, silu" in printed


def test_the_example_target_loads(tmp_path):
    (tmp_path / "target.toml").write_text(examples("docs/targets.md", "toml")[0])
    assert enginecheck.load_target(tmp_path / "target.toml").limits["memory"] == 24 << 30


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.S)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_public_name_imports():
    assert [name for name in enginecheck.__all__ if getattr(enginecheck, name).__name__ != name] == []
