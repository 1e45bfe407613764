"""`run` for each task that is not generation."""

import json
import re

import pytest

from fixtures.encoders.samples import PAIRS, TEXTS
from tests.encoders import ENCODERS, recorded
from tests.support import TOLERANCE, relative_error


def test_an_embedding_is_one_line_of_json(cli):
    result = cli("run", ENCODERS / "qwen3", TEXTS[0], "--prompt-name", "query")
    assert relative_error(json.loads(result.out), recorded("qwen3")["queries"][0]) <= TOLERANCE


def test_a_pair_gets_its_likeliest_class_first(cli):
    result = cli("run", ENCODERS / "bert-pairs", PAIRS[0][0], "--pair", PAIRS[0][1], "--top", "1")
    assert result.out.split()[1:] == [f"LABEL_{recorded('bert-pairs')['pairs'][0].argmax()}"]


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["llama-reward", "the cat"], r"-?\d\.\d+\n"),
        (["bert-tags", "jumping"], r"\S+% +LABEL_\d +0:7 +jumping\n"),
        (["albert", "the [MASK]", "--top", "2"], r"(\S+% +\S+\n){2}"),
        (["distilbert", "where?", "--pair", "garden"], r"\S+% +0:6 +garden\n"),
        (["qwen3", "the cat", "--task", "generate", "--max-tokens", "2"], r"[^\[]*\n"),
    ],
)
def test_each_task_prints_its_result(cli, arguments, pattern):
    result = cli("run", ENCODERS / arguments[0], *arguments[1:])
    assert result.code == 0 and re.fullmatch(pattern, result.out)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["distilbert", "where?"], "--pair"),
        (["bert", "a", "--pair", "b"], "task is embed"),
        (["bert", "a", "--task", "generate"], "can only embed"),
        (["bert-tags", "cat " * 400], "402 tokens"),
    ],
)
def test_a_wrong_call_is_an_error(cli, arguments, words):
    result = cli("run", ENCODERS / arguments[0], *arguments[1:])
    assert (result.code, result.out) == (2, "") and words in " ".join(result.err.split())
