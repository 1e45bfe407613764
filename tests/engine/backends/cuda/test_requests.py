"""Forks, truncation and the prefix cache over the device's pages and states."""

import pytest

from enginecheck import load
from enginecheck.engine.backends.cuda.source import PAGE
from tests.engine.serving.support import assert_forks_and_truncates, assert_requests_are_independent
from tests.engine.serving.test_every_fixture import assert_shares_pages
from tests.engine.serving.test_windows import assert_slides
from tests.support import fixture, recorded

SLOW = ("test_other_families", "test_across_pages", "test_sliding")


def test_attention_beside_states(anywhere):
    with load(fixture("lfm2"), "cuda", context=32) as engine:
        assert_requests_are_independent(engine, recorded("lfm2").ids[:14], tokens=2)


@pytest.mark.parametrize("name", ["gemma2", "mamba2", "phi3-longrope"])
def test_other_families(anywhere, name):
    with load(fixture(name), "cuda", context=32) as engine:
        assert_forks_and_truncates(engine, recorded(name))
        assert_requests_are_independent(engine, recorded(name).ids, tokens=2)


def test_across_pages(anywhere):
    with load(fixture("llama"), "cuda", context=2 * PAGE) as engine:
        assert_shares_pages(engine, PAGE + 9, PAGE)


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v4"])
def test_sliding_caches(anywhere, name):
    assert_slides(name, "cuda")
