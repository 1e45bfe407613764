"""Sliding and chunked layers keep only their window, and whatever needs older positions computes them again."""

import itertools
import random

import numpy as np
import pytest

from enginecheck import check, load
from enginecheck.examine.footprint import REWIND
from tests.engine.serving.support import EXACT, assert_drafts_change_nothing, assert_same, held, watched_steps
from tests.interrupts import at_bytecode, interrupt
from tests.support import MODELS, RECURRENT_TOLERANCE, copy_safetensors, fixture, relative_error

IDS = np.random.default_rng(0).integers(3, 72, 3000).tolist()
# Windows beside full layers, alone, in shared caches, with sinks, in compressed attention; and chunks.
SLIDING = ("gemma2", "mistral", "gemma4_text", "gpt_oss", "deepseek_v4", "llama4")


def held_bytes(session):
    return sum(session._memory.blocks().values())


def assert_slides(name, backend):
    """Against the logits that transformers recorded for 420 ids."""
    with np.load(MODELS / name / "long.npz") as recorded:
        ids, want = recorded["ids"], recorded["decoded"][-1]
    with load(fixture(name), backend, threads=1, context=512) as engine:
        session = engine.session()
        session.feed(ids[:400])
        session.feed(ids[400:410])
        earliest = session._memory.earliest
        assert 256 < earliest <= 400 - REWIND
        for length in (410, earliest, earliest - 1):
            fork = session.fork()
            fork.truncate(length)
            rewinds = length == 410 or (length == earliest and not engine._model.recurrent)
            assert fork._memory.length == length * rewinds
            assert relative_error(fork.feed(ids[length:]), want) < RECURRENT_TOLERANCE
        assert relative_error(session.feed(ids[410:]), want) < RECURRENT_TOLERANCE


@pytest.mark.parametrize("backend", ["native", "numpy"])
@pytest.mark.parametrize("name", SLIDING)
def test_logits_after_old_positions_are_dropped(name, backend):
    assert_slides(name, backend)


@pytest.fixture(params=[7, 300])
def window(request):
    return request.param


@pytest.fixture
def source(tmp_path, window):
    return copy_safetensors("gemma2", tmp_path, config={"sliding_window": window, "max_position_embeddings": 1 << 17})


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_memory_stops_growing_and_is_within_the_estimate(tmp_path, window, backend):
    source = copy_safetensors("mistral", tmp_path, config={"sliding_window": window, "max_position_embeddings": 4096})
    with load(source, backend, threads=1) as engine:
        session, sizes, bound = engine.session(), [], engine._model.backend.memory_bytes
        while session.length < 2500:
            session.feed(IDS[: 1 + session.length % 251])
            sizes.append(held_bytes(session))
            assert sizes[-1] <= bound(session.length)
        assert max(sizes) <= bound(window + 800) == bound(4096)
        assert backend != "native" or engine.report.memory.cache == bound(4096)


def test_the_estimate_counts_full_layers_whole(source):
    with load(source, "native", context=8192) as engine:
        assert engine.report.memory.cache == engine._model.backend.memory_bytes(8192)
    short, long = (check(source, context=context).memory.cache for context in (256, 1 << 17))
    assert long / short == pytest.approx(512 / 2, rel=0.02)


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_any_feeds_forks_and_truncations_match_caches_that_drop_nothing(source, backend, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("enginecheck.engine.compile.compiler.windows", lambda _: {})
        with load(source, backend, threads=1, context=1200) as whole:
            want = whole.logits(IDS[:1200])
    rng, rewound = random.Random(0), set()
    with load(source, backend, threads=1, context=1200) as engine:
        sessions = [engine.session()]
        for _ in range(40):
            session = rng.choice(sessions)
            if rng.random() < 0.2:
                sessions.append(session := session.fork())
            if session.length > 900 or rng.random() < 0.3:
                session.truncate(max(session.length - rng.choice((1, REWIND, 100, 400)), 0))
                rewound.add(session._memory.length == session.length)
            got = session.feed(IDS[session.length : min(session.length + rng.choice((1, 30, 255, 300)), 1200)])
            assert relative_error(got, want[session.length - 1]) <= (0 if backend == "native" else 1e-5)
    assert rewound == {False, True}


def test_the_prefix_cache_serves_what_it_still_holds(source):
    options = EXACT | {"max_tokens": 3}
    with load(source, "native", threads=1, context=2048) as engine:

        def cached(ids):
            got = engine.complete(ids, **options)
            assert_same(engine, got, engine.complete(ids, cache=False, **options))
            return got.usage.cached_tokens

        reply = engine.complete(IDS[:900], max_tokens=400, ignore_eos=True).ids
        assert cached([*IDS[:900], *reply, 1]) == 1299  # a next turn
        assert cached([*IDS[:895], 1, 2]) == 895  # one that leaves the reply out
        assert [cached(IDS[:200] + [each] * 700) for each in range(3)] == [0, 200, 200]  # after a system prompt
        with held(engine):
            streams = [engine.stream(IDS[1000:length], **options) for length in (2900, 1100, 2000, 2800)]
        for stream, length in zip(streams, (2900, 1100, 2000, 2800), strict=True):
            assert_same(engine, stream.result(), engine.complete(IDS[1000:length], cache=False, **options))


def test_drafts_while_pages_are_dropped(source, window, monkeypatch):
    with load(source, "native", threads=1, context=1024) as engine:
        prompt = IDS[: 256 + window + REWIND - 20]
        assert max(assert_drafts_change_nothing(engine, monkeypatch, prompt, max_tokens=70, **EXACT)) > 20
        steps = watched_steps(engine)
        engine.complete(prompt, max_tokens=1)
        assert steps == [[(len(prompt) - 1, 1)]]


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_an_interrupt_while_pages_are_dropped_loses_nothing(backend):
    with load(fixture("gemma2"), backend, threads=1, context=600) as engine:
        base = engine.session()
        base.feed(IDS[:500])
        base.feed(IDS[500:560])
        want = base.fork().feed(IDS[560:562])
        for index in itertools.count(0, 7 if backend == "native" else 97):
            session = base.fork()
            try:
                if not at_bytecode(index, interrupt, lambda session=session: session.feed(IDS[560:561]))[0]:
                    break
            except KeyboardInterrupt:
                pass
            assert relative_error(session.feed(IDS[session.length : 562]), want) < 1e-5
        assert base._memory.earliest < 512 < session._memory.earliest
