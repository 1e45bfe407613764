"""Qwen4's indexer, which picks whole runs of keys."""

import numpy as np
import pytest

import enginecheck
from tests.support import RECURRENT_TOLERANCE, copy_safetensors, fixture, recorded, relative_error

NAME, IDLE = "qwen4_text", 11  # three runs of three tokens, and two of a fourth


def test_the_indexer_is_needed_from_the_run_that_it_leaves_out(tmp_path):
    (target := tmp_path / "dense.toml").write_text(
        'extends = "builtin"\n[units]\nattention = ["grouped", "qk-norm", "output-gate", "sparse-indexer"]\n'
    )
    (refusal,) = enginecheck.check(fixture(NAME), target, context=IDLE + 1).refusals
    assert (refusal.code, refusal.key) == ("attention.run-indexer", "indexer_budget")
    assert f"--context {IDLE}" in refusal.remedy
    want = recorded(NAME)
    with enginecheck.load(fixture(NAME), target=target, context=IDLE) as engine:
        assert relative_error(engine.logits(want.ids[:IDLE]), want.logits[:IDLE]) < RECURRENT_TOLERANCE


def test_the_picks_matter(tmp_path):
    want = recorded(NAME)
    with enginecheck.load(copy_safetensors(NAME, tmp_path, config={"indexer_budget": 63})) as engine:
        errors = list(map(relative_error, engine.logits(want.ids), want.logits))
    assert max(errors[:IDLE]) < RECURRENT_TOLERANCE and np.median(errors[IDLE:]) > 0.02


def test_the_cache_has_an_index_key_for_each_run():
    short, long = (enginecheck.check(fixture(NAME), context=n, memory="1GiB").memory.cache for n in (30, 60))
    keys, padded_values, index_keys = 2 * 16, 2 * 32, 10 / 3
    assert (long - short) / 30 / 4 == pytest.approx(keys + padded_values + index_keys, abs=1)
