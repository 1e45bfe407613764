"""`-t all`, the line that points to it, and the page."""

import pytest

from enginecheck.lowering.target import shipped
from tests.support import MODELS


def test_all_targets_give_one_matrix_with_reasons(cli):
    result = cli(MODELS / "qwen2", "-t", "all")
    assert result.code == 1
    assert "minimal ✗ refused Attention: biases on the projections" in result.words
    assert [line.split()[0] for line in result.out.splitlines() if line.startswith(tuple(shipped()))] == [*shipped()]
    assert "    remedy" not in result.out
    assert "`-o html=FILE`" in result.out.splitlines()[-1]


def test_all_targets_still_say_why_a_source_is_unreadable(cli):
    for sources in (["absent"], [MODELS / "llama", "absent"]):
        result = cli(*sources, "-t", "all")
        assert (result.code, "absent cannot be read: no such file" in result.words) == (2, True)


def test_a_plain_verdict_ends_by_pointing_to_all_targets(cli):
    assert cli(MODELS / "llama").out.endswith("and the other targets, add `-t all`.\n")


@pytest.mark.parametrize("more", [["-t", "minimal"], ["--format", "json"], ["--format", "markdown"], ["absent"]])
def test_other_verdicts_do_not(cli, more):
    assert "-t all" not in cli(MODELS / "llama", *more).out


def test_the_page_is_written_beside_the_text(cli, tmp_path):
    result = cli(MODELS / "llama", MODELS / "qwen2", "-t", "minimal", "--memory", "1GiB", "-o", "html=report.html")
    page = (tmp_path / "report.html").read_text()
    assert (result.code, page.count('class="bar"'), "biases on the projections" in page) == (1, 2, True)
    assert "attention.bias" in result.out
