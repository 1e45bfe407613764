"""A safetensors checkpoint with its tokenizer is admitted just where the real converter and llama.cpp got through."""

import json

import pytest

import enginecheck
from tests.runtimes.llamacpp import conversions, sources

LINES = conversions.lines("sources")
CONTEXT = 7  # within every fixture's window, so that a window that conversion drops does not count


def check(line, folder):
    return enginecheck.check(sources.write(line, folder), "llama.cpp", CONTEXT, ignore=["*"])


@pytest.mark.parametrize("line", LINES, ids=lambda line: json.dumps(line, separators=(",", ":")).replace('"', ""))
def test_the_verdict_is_the_converters_whatever_is_waived(line, tmp_path):
    refusals = [each for each in check(line, tmp_path).refusals if each.code != "llamacpp.drift"]
    assert bool(refusals) == bool(line["stops"]), refusals


def test_a_pad_token_that_was_added_without_a_resize_is_named(tmp_path):
    (refusal,) = check(
        {"fixture": "llama", "tokenizer": "bytes", "settings": {"pad_token": "[PAD]"}}, tmp_path
    ).refusals
    assert (refusal.code, refusal.key) == ("llamacpp.converter", "vocab_size")
    assert "'[PAD]' has the id 72, beyond the embedding's 72 rows" in refusal.message
    assert enginecheck.check(tmp_path).admitted
