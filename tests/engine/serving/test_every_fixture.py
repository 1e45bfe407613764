"""Forks, truncation, drafts and the prefix cache on every family, whatever its caches and states are."""

import numpy as np
import pytest

from enginecheck import Refused, load
from tests.engine.serving.support import (
    EXACT,
    assert_drafts_change_nothing,
    assert_forks_and_truncates,
    assert_requests_are_independent,
)
from tests.support import fixture, fixture_names, oracle_unless, recorded, relative_error

# A window, recurrent states beside attention, latent attention, and each rope that changes with the length.
SOME = ("gemma2", "qwen3_next", "deepseek_v3", "llama-dynamic", "llama-longrope", "phi3-longrope")
LONG = 300  # more than a page of any backend, and than two steps


def cases(everywhere):
    for at, name in enumerate(fixture_names()):
        for backend in ("native", "numpy"):
            native = backend == "native"
            quick = (native and everywhere and at % 3 == 0) or name in (SOME if native or everywhere else SOME[:1])
            yield oracle_unless(quick, name, backend)


@pytest.mark.parametrize(("name", "backend"), list(cases(everywhere=True)))
def test_the_recorded_ids(name, backend, monkeypatch):
    want = recorded(name)
    with load(fixture(name), backend, threads=1, context=32) as engine:
        assert_forks_and_truncates(engine, want)
        assert_requests_are_independent(engine, want.ids, tokens=3)
        rows = assert_drafts_change_nothing(engine, monkeypatch, want.ids[:5], max_tokens=24, **EXACT)
        assert (max(rows) > 1) == (backend == "native" and not engine._model.recurrent)


@pytest.mark.parametrize(("name", "backend"), list(cases(everywhere=False)))
def test_across_pages(name, backend):
    try:
        engine = load(fixture(name), backend, threads=1, context=LONG + 20)
    except Refused as refused:
        pytest.skip(f"it has no such context: {refused.refusals[0].message}")
    with engine:
        assert_shares_pages(engine)


def test_a_quantised_model_with_its_float16_cache():
    with load(fixture("llama-q4_0", "gguf"), "native", threads=2, context=LONG + 20) as engine:
        assert_shares_pages(engine)


def assert_shares_pages(engine, length=LONG, page=256):
    ids = np.random.default_rng(0).integers(engine.vocabulary, size=length).tolist()
    session = engine.session()
    session.feed(ids)
    for kept in (page + 3, page, page - 3):
        fork, fresh = session.fork(), engine.session()
        fork.truncate(kept)
        fresh.feed(ids[:kept])
        assert relative_error(fork.feed(ids[:9]), fresh.feed(ids[:9])) < 1e-4
    fresh = engine.session()
    fresh.feed(ids)
    assert relative_error(session.feed([1]), fresh.feed([1])) < 1e-4
    if engine.backend == "native":
        assert_requests_are_independent(engine, ids)
