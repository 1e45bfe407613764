"""What the prefix cache and forks share, what they must not, and what is evicted."""

import itertools
import random

import numpy as np
import pytest

from enginecheck import load
from enginecheck.engine.decoder.prompts import prompt_feed
from fixtures.towers.cases import CASES, WORDS, conversation, picture
from tests.engine.serving.support import EXACT, assert_same, held, watched_steps
from tests.engine.vision import support as towers
from tests.interrupts import at_bytecode, interrupt
from tests.support import BACKENDS, fixture, recorded, relative_error

IDS = np.random.default_rng(0).integers(3, 72, 700).tolist()


def cached(engine, ids, **options):
    return engine.complete(ids, max_tokens=1, **options).usage.cached_tokens


def test_a_second_turn_computes_only_what_is_new(engine):
    messages = [{"role": "user", "content": "What is the capital of France? " * 40}]
    first = engine.complete(messages, max_tokens=1)
    messages += [{"role": "assistant", "content": "Paris"}, {"role": "user", "content": "And of Spain?"}]
    steps = watched_steps(engine)
    second = engine.complete(messages, max_tokens=3, **EXACT)
    assert second.usage.cached_tokens == first.usage.prompt_tokens > 256
    assert steps[0] == [(first.usage.prompt_tokens, second.usage.prompt_tokens - first.usage.prompt_tokens)]
    assert_same(engine, second, engine.complete(messages, max_tokens=3, cache=False, **EXACT))


def test_full_pages_are_held_once(engine):
    page = engine._model.backend.memory_bytes(1)
    assert [cached(engine, [*IDS[:600], last, 1]) for last in (0, 1, 2, 2)] == [0, 600, 600, 601]
    assert engine.stats().cached_memory == (2 + 3) * page
    assert cached(engine, [*IDS[:600], 2, 1, 1]) == 602  # it takes the place of its own prefix
    assert engine.stats().cached_memory == (2 + 3) * page


@pytest.mark.parametrize("limit", ["memory", "prefixes"])
def test_the_least_lately_used_is_evicted(engine, limit):
    engine.set_limits(**{limit: 3 * (engine._model.backend.memory_bytes(1) if limit == "memory" else 1)})
    assert [cached(engine, [first] * 9) for first in (3, 4, 3, 5, 6, 3, 4)] == [0, 0, 8, 0, 0, 8, 0]
    engine.set_limits(prefixes=0)
    assert engine.stats().cached_memory == cached(engine, [4] * 9) == cached(engine, [4] * 9) == 0


def test_a_request_may_keep_out_of_the_cache(engine):
    assert [cached(engine, IDS[:9], cache=each) for each in (False, True, False, True)] == [0, 0, 0, 8]


def test_requests_that_arrive_together_compute_their_prefix_about_once(engine):
    with held(engine):
        streams = [engine.stream([*IDS[:600], last], max_tokens=9, ignore_eos=True) for last in range(4)]
    first, *others = (stream.result().usage.cached_tokens for stream in streams)
    assert first == 0 and min(others) >= 600 - engine._model.step_tokens


def test_a_recurrent_model_keeps_its_states_where_requests_part():
    with load(fixture("mamba2"), "native", context=768) as engine:
        prompts = [IDS[:100] + [each] * 30 for each in range(3)]
        assert [cached(engine, each) for each in prompts] == [0, 0, 100]
        assert cached(engine, prompts[0][:-3] + IDS[:20]) == 130 - 8
        assert cached(engine, prompts[0] + IDS[:20]) == 130


@pytest.mark.parametrize(
    ("name", "want"),
    [("llama-dynamic", [0, 9, 0, 0, 29]), *((f"{each}-longrope", [0, 9, 0, 29, 29]) for each in ("llama", "phi3"))],
)
def test_a_prefix_serves_only_under_the_same_rope(name, want):
    with load(fixture(name), context=64) as engine:
        assert [cached(engine, IDS[:length]) for length in (9, 12, 29, 30, 30)] == want


def asked(seed, after):
    parts = [{"type": "text", "text": WORDS}, {"type": "image", "image": picture(20, 30, seed)}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": after}]}]


@pytest.mark.parametrize(
    "name", [each if each in ("gemma3", "qwen3_5") else pytest.param(each, marks=pytest.mark.oracle) for each in CASES]
)
def test_pictures_share_a_prefix_only_if_their_pixels_are_the_same(name):
    with load(towers.TOWERS / name, "native", threads=1) as engine:
        options, tower, runs = EXACT | {"max_tokens": 3}, engine._model.tower, []
        ids, feed = prompt_feed(engine._model, asked(1, WORDS))
        places = np.flatnonzero(feed().pictures.source >= 0)
        prompts = [asked(1, WORDS), asked(2, WORDS), asked(1, WORDS + "a")]
        wants = [engine.complete(each, cache=False, **options) for each in prompts]
        engine._model.tower = lambda pixels: (runs.append(len(gots)), tower(pixels))[1]
        gots = []
        for prompt in prompts:
            gots.append(engine.complete(prompt, **options))
        engine._model.tower = tower
        for got, want in zip(gots, wants, strict=True):
            assert_same(engine, got, want)
        assert gots[1].usage.cached_tokens <= places[0] and gots[2].usage.cached_tokens > places[-1]
        assert set(runs) == {0, 1}
        stand_ins = np.where(np.isin(np.arange(len(ids)), places), engine._model.vision.splice.stand_in, ids)
        assert cached(engine, stand_ins) <= places[0]

        reply = towers.recorded(name)[1]["reply"].tolist()
        suppressed = {each: -np.inf for each in engine.tokenizer.lexicon.control if each < engine.vocabulary}
        with held(engine):
            beside = [engine.stream([5, each], max_tokens=40, ignore_eos=True) for each in range(3)]
            stream = engine.stream(conversation(), max_tokens=len(reply), logit_bias=suppressed)
        assert list(stream.result().ids) == reply and all(len(each.result().ids) == 40 for each in beside)


@pytest.mark.parametrize(
    "name", [each if each in ("gemma3", "qwen3_5") else pytest.param(each, marks=pytest.mark.oracle) for each in CASES]
)
def test_a_session_with_pictures_forks_and_truncates(name):
    inputs, want = towers.recorded(name)
    ids, reply = inputs.pop("input_ids")[0], want["reply"]
    with load(towers.TOWERS / name, "native", threads=1) as engine:
        session = engine.session()
        session.feed(ids, **inputs)
        session.feed([5, 6])
        fork = session.fork()
        fork.truncate(len(ids) - 3)
        steps = [fork.feed(ids[-3:]), *(fork.feed([token]) for token in reply[:-1])]
        assert relative_error(steps, want["decoded"]) < 3e-4
        first = int(np.flatnonzero(ids == engine._model.vision.splice.token)[0])
        if engine._model.vision.splice.unmasked:
            with pytest.raises(ValueError, match=f"inside a picture whose tokens see each other: use {first} or"):
                session.truncate(first + 2)
        session.truncate(first - 1)
        assert relative_error(session.feed(ids[first - 1 :], **inputs), want["decoded"][0]) < 3e-4


@pytest.mark.parametrize("name", ["llama-dynamic", "llama-longrope", "phi3-longrope", "lfm2"])
def test_any_feeds_forks_and_truncations_are_as_if_the_rest_had_never_been_fed(name):
    rng = random.Random(0)
    with load(fixture(name), "native", threads=1, context=256) as engine:
        sessions = [(engine.session(), [])]
        for _ in range(60):
            session, feeds = rng.choice(sessions)
            if rng.random() < 0.2:
                sessions.append((session := session.fork(), feeds := list(feeds)))
            while rng.random() < 0.4:
                session.truncate(rng.randint(session.length // 2, session.length))
                while (extra := sum(map(len, feeds)) - session.length) > 0:
                    feeds[-1:] = filter(None, [feeds[-1][:-extra]])
            feeds.append(rng.sample(IDS, rng.choice((1, 1, 4, 13))))
            fresh = engine.session()
            assert np.array_equal(session.feed(feeds[-1]), [fresh.feed(each) for each in feeds][-1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_truncate_takes_only_a_length_that_the_session_had(backend):
    want = recorded("llama")
    with load(fixture("llama"), backend) as engine:
        session = engine.session().fork()
        session.feed(want.ids[:5])
        for length in (-1, 6, 2.0, True, None):
            with pytest.raises(ValueError, match="from 0 to the session's 5"):
                session.truncate(length)
        for length in (5, 0):
            session.truncate(length)
            assert relative_error(session.feed(want.ids[length:]), want.logits[-1]) < 1e-4


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_an_interrupted_truncate_is_done_or_not(name):
    want, lengths = recorded(name), set()
    with load(fixture(name), "native", threads=1) as engine:
        for index in itertools.count(0, 5):
            session = engine.session()
            session.feed(want.ids[:20])
            try:
                if not at_bytecode(index, interrupt, lambda session=session: session.truncate(12))[0]:
                    break
            except KeyboardInterrupt:
                lengths.add(session.length)
            assert relative_error(session.feed(want.ids[session.length :]), want.logits[-1]) < 3e-4
    assert lengths == {12, 20}
