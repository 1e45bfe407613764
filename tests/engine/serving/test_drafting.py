"""Drafts from the context: they save steps, and change no reply."""

import numpy as np
import pytest

from enginecheck import load
from enginecheck.engine.serving.drafting import LONGEST, Lookup, StepCosts
from tests.engine.serving.support import EXACT, assert_drafts_change_nothing, drafting_from, held, watched_steps
from tests.support import copy_safetensors, fixture, read_tensors

IDS = np.random.default_rng(0).integers(3, 72, 700).tolist()
SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 8, "maxItems": 9}


def lookup_of(*ids):
    return Lookup(np.array(ids, np.int32))


def test_a_draft_follows_the_longest_match_and_of_those_the_latest():
    assert lookup_of(1, 2, 3, 4, 9, 2, 5, 6, 1, 2).draft(2).tolist() == [3, 4]
    assert lookup_of(1, 2, 3, 4, 1, 2, 5, 6, 1, 2).draft(2).tolist() == [5, 6]
    assert lookup_of(7, 1, 2, 1, 2).draft(5).tolist() == [1, 2, 1, 2, 1]
    assert lookup_of(*IDS, *IDS[100:140]).draft(9).tolist() == IDS[140:149]
    assert lookup_of(1, 2, 3).chances(5) == lookup_of(1).chances(5) == []


def steps_for(prompt, reply, cost):
    """The time that a reply takes, in plain steps, if a step of several rows costs so many."""
    lookup, costs, done, time = lookup_of(*prompt), StepCosts(), 0, 0
    while done < len(reply):
        (count,) = costs.counts([lookup.chances(len(reply) - done - 1)], 100)
        costs.note(lookup, count + 1, seconds := cost(count + 1) if count else 1)
        time += seconds
        for drafted in [*lookup.draft(count), None]:
            lookup.add(reply[done])
            if reply[(done := done + 1) - 1] != drafted:
                break
    return time


@pytest.mark.parametrize("cost", [lambda rows: 1.4 + 0.1 * rows, lambda rows: 1 + 0.25 * rows])
def test_copying_gains_and_other_text_loses_little(cost):
    assert 300 / steps_for(IDS, IDS[200:500], cost) > 2.5
    zipf = np.random.default_rng(0).zipf(1.3, 1000) % 30_000
    assert steps_for(zipf[:200], zipf[200:], cost) < 1.01 * 800
    misleading = [token for start in range(0, 600, 6) for token in (*IDS[start : start + 5], 0)]
    assert steps_for(IDS, misleading, cost) < 1.03 * 600


def test_requests_share_the_rows_of_a_step_by_their_chances():
    sure, doubtful = [0.99**at for at in range(1, 9)], [0.2, 0.1]
    assert StepCosts().counts([sure, doubtful, []], 100) == [8, 0, 0]
    assert StepCosts().counts([sure, sure], 6) == [3, 3]
    assert StepCosts().counts([doubtful], 100) == [0]


@pytest.mark.parametrize(
    "options",
    [
        {"ignore_eos": True},
        EXACT | {"top_p": 0.9, "top_k": 20, "min_p": 0.01},
        EXACT | {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.3, "logit_bias": {5: 2}},
        {"schema": SCHEMA, "temperature": 1.0, "seed": 1, "logprobs": 1},
    ],
)
def test_any_sampling_gives_the_same_reply_in_fewer_steps(engine, monkeypatch, options):
    rows = assert_drafts_change_nothing(engine, monkeypatch, IDS[:240], max_tokens=70, **options)
    assert len(rows) <= 9 and max(rows) > 8


def test_a_stop_inside_a_draft_ends_the_reply_and_its_cache_there(engine, monkeypatch):
    options = {"max_tokens": 40, "temperature": 5.0, "seed": 3}
    events = list(engine.stream(IDS[:9], draft=False, cache=False, ignore_eos=True, **options))
    ids = [event.ids[0] for event in events]
    stop = next(e.text for at, e in enumerate(events) if at > 12 and e.text not in "".join(x.text for x in events[:at]))
    assert sum(assert_drafts_change_nothing(engine, monkeypatch, IDS[:9], stop=stop, ignore_eos=True, **options)) > 40
    length = len(engine.complete(IDS[:9], stop=stop, cache=False, ignore_eos=True, **options).ids)
    assert engine.complete(IDS[:9] + ids, max_tokens=1).usage.cached_tokens == 9 + length - 1 < 40
    last = next(at for at in range(12, 40) if ids[at] not in ids[:at])
    engine.tokenizer.stop_ids = frozenset([ids[last]])
    assert len(assert_drafts_change_nothing(engine, monkeypatch, IDS[:9], **options)) < last


@pytest.mark.parametrize("name", ["llama-q4_0", "gemma2", "qwen3_moe"])
@pytest.mark.parametrize("threads", [1, 2])
def test_drafts_across_pages_and_up_to_the_end_of_the_context(name, threads, monkeypatch):
    with load(fixture(name, "gguf"), "native", threads, context=560) as engine:
        rows = assert_drafts_change_nothing(engine, monkeypatch, IDS[:490], max_tokens=None, **EXACT)
        assert max(rows) == LONGEST + 1


def test_a_reply_that_repeats_itself_is_drafted_by_default(engine):
    steps = watched_steps(engine)
    assert engine.complete("Hi", max_tokens=300, logit_bias={70: 100}).ids == (70,) * 300
    assert len(steps) < 100


def test_generate_drafts_too(engine, monkeypatch):
    engine.tokenizer.stop_ids = frozenset()
    want, steps = engine.complete("Hi", max_tokens=60, draft=False), watched_steps(engine)
    drafting_from(monkeypatch, [0] * want.usage.prompt_tokens + list(want.ids))
    assert "".join(engine.generate("Hi", 60)) == want.text
    assert len(steps) == 4


def test_requests_draft_beside_each_other(engine, monkeypatch):
    options = {"max_tokens": 90, "ignore_eos": True, "logprobs": 2, "cache": False}
    wants = [engine.complete(IDS[:length], draft=False, **options) for length in (200, 9, 500)]
    monkeypatch.setattr(StepCosts, "counts", lambda _, chances, room: [min(len(each), 5) for each in chances])
    steps = watched_steps(engine)
    with held(engine):
        streams = [engine.stream(IDS[:length], **options) for length in (200, 9, 500)]
    assert [stream.result() for stream in streams] == wants
    assert any([count for _, count in step] == [6, 6, 6] for step in steps)


def test_a_draft_stays_within_the_reserved_memory(engine, monkeypatch):
    drafting_from(monkeypatch, IDS)
    steps = watched_steps(engine)
    engine.complete(IDS[:250], max_tokens=300, **EXACT)
    assert all(start + count <= 512 for ((start, count),) in steps if start < 512)
    assert (512, LONGEST + 1) in (step[0] for step in steps)


def test_a_draft_that_is_not_finite_spoils_nothing(tmp_path, monkeypatch):
    table = read_tensors("llama")["model.embed_tokens.weight"].copy()
    table[0] = np.nan
    with load(copy_safetensors("llama", tmp_path, tensors={"model.embed_tokens.weight": table}), "native") as engine:
        options = EXACT | {"max_tokens": 9, "logit_bias": {0: -np.inf}, "cache": False}
        want, steps = engine.complete([4, 5, 6], draft=False, **options), watched_steps(engine)
        drafting_from(monkeypatch, [0] * 12)
        assert engine.complete([4, 5, 6], **options) == want
        assert steps[1:3] == [[(3, 8)], [(3, 1)]]


def test_a_step_that_fails_is_tried_again_without_its_draft(engine, monkeypatch):
    options, backend = EXACT | {"max_tokens": 9, "cache": False}, engine._model.backend
    want, step = engine.complete([4], draft=False, **options), backend.step

    def failing(segments, keep):
        if segments[0].count > 1:
            raise MemoryError
        step(segments, keep)

    backend.step = failing
    drafting_from(monkeypatch, IDS)
    assert engine.complete([4], **options) == want


def test_products_in_numpy_take_no_drafts(tmp_path, monkeypatch):
    head = {"lm_head.weight": read_tensors("llama")["lm_head.weight"].astype(np.float64)}
    with load(copy_safetensors("llama", tmp_path, tensors=head), "native") as engine:
        assert engine.fallbacks == ("F64",)
        assert max(assert_drafts_change_nothing(engine, monkeypatch, [4, 5], max_tokens=9, **EXACT)) == 1
