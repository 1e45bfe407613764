"""Requests beside each other: shared steps, limits, failures and the end of the process."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from enginecheck import Busy, ContextFull, load
from enginecheck.engine.serving.intake import AHEAD
from tests.engine.serving.support import EXACT, assert_same, held, watched_steps
from tests.engine.test_serving import in_new_process, posix
from tests.interrupts import at_bytecode
from tests.support import copy_safetensors, fixture, read_tensors


def some_ids(count, seed=0):
    return np.random.default_rng([seed, count]).integers(3, 72, count).tolist()


def settled(engine):
    """Wait until the scheduler's thread has ended."""
    if thread := engine._scheduler._thread:
        thread.join(60)
    assert not engine._scheduler._thread


def test_requests_and_generate_share_steps(engine):
    want, steps = "".join(engine.generate("Hi", 6)), watched_steps(engine)
    with ThreadPoolExecutor(1) as pool:
        with held(engine):
            streams = [engine.stream(some_ids(5, seed), max_tokens=6, ignore_eos=True) for seed in range(7)]
            text = pool.submit("".join, engine.generate("Hi", 6))
            while engine.stats().running < 8:
                assert not text.done()
        assert text.result() == want
    assert [len(stream.result().ids) for stream in streams] == [6] * 7
    assert [len(step) for step in steps] == [8] * 6


def test_a_long_prompt_stalls_neither_decoding_nor_a_short_prompt(engine):
    steps = watched_steps(engine)
    with held(engine):
        streams = [engine.stream(some_ids(count), max_tokens=4, ignore_eos=True) for count in (700, 5)]
    assert [len(stream.result().ids) for stream in streams] == [4, 4]
    shared = [step for step in steps if (5, 1) in step or (6, 1) in step or (7, 1) in step]
    assert [[count for _, count in step] for step in shared] == [[1, 64]] * 3
    assert steps.index(shared[-1]) <= 4


def test_a_full_queue_is_busy_until_a_place_is_free(engine):
    engine.set_limits(running=2, waiting=1)
    steps = watched_steps(engine)
    with held(engine):
        streams = [engine.stream([5, seed], max_tokens=3, ignore_eos=True) for seed in range(3)]
        assert engine.stats()[:2] == (2, 1)
        with pytest.raises(Busy, match="busy: 2 requests run, and 1 wait"):
            engine.stream("a")
        streams[0].cancel()
        streams.append(engine.stream([6], max_tokens=3, ignore_eos=True))
    assert [stream.result().finish_reason for stream in streams] == ["cancelled", "length", "length", "length"]
    assert [len(step) for step in steps] == [2, 2, 2, 1, 1, 1]
    engine.set_limits(running=1, waiting=0)
    for _ in range(20):
        assert engine.complete("a", max_tokens=1).ids


@pytest.mark.parametrize(
    "name", ["llama-dynamic", *(pytest.param(each, marks=pytest.mark.oracle) for each in ("llama", "qwen3_next"))]
)
def test_the_youngest_gives_way_to_the_memory_limit_and_loses_no_token(name):
    with load(fixture(name), "native", threads=1, context=768) as engine:
        backend, options = engine._model.backend, EXACT | {"max_tokens": 270}
        prompts = [some_ids(245, seed) for seed in range(2)]
        wants = [engine.complete(prompt, cache=False, **options) for prompt in prompts]
        engine.set_limits(memory=(limit := 2 * backend.memory_bytes(512)))
        steps, step, used = watched_steps(engine), backend.step, []
        backend.step = lambda *arguments: (step(*arguments), used.append(sum(engine.stats()[2:])))
        with held(engine):
            streams = [engine.stream(prompt, **options) for prompt in prompts]
        for stream, want in zip(streams, wants, strict=True):
            assert_same(engine, stream.result(), want)
        assert max(used) <= limit
        assert sum(count for each in steps for _, count in each) > 2 * (245 + 269) and max(map(len, steps)) == 2


def test_the_memory_limit_bounds_one_request(engine):
    engine.set_limits(memory=engine._model.backend.memory_bytes(256))
    with pytest.raises(ContextFull, match="room for 256 within the memory limit"):
        engine.stream(some_ids(257))
    with held(engine):
        streams = [engine.stream(some_ids(250), max_tokens=None, ignore_eos=True) for _ in range(2)]
        assert engine.stats()[:2] == (1, 1)
    assert [(len(got.ids), got.finish_reason) for got in (each.result() for each in streams)] == [(7, "length")] * 2


def test_the_memory_given_to_load_bounds_the_requests(engine):
    sizes, page = engine.report.memory, engine._model.backend.memory_bytes(1)
    with load(fixture("llama-chat"), "native", context=768, memory=sizes.weights + sizes.working + 5 * page) as bounded:
        with held(bounded):
            streams = [bounded.stream([each], max_tokens=1) for each in range(7)]
            assert bounded.stats()[:2] == (5, 2)
        assert all(stream.result().ids for stream in streams) and bounded.stats().cached_memory <= 5 * page


@pytest.mark.parametrize("limits", [{"running": 0}, {"waiting": -1}, {"prefixes": 1.5}, {"memory": "much"}])
def test_bad_limits(engine, limits):
    with pytest.raises(ValueError, match=r"must be a whole number|is no size"):
        engine.set_limits(**limits)


def test_generate_is_lazy_and_never_busy(engine):
    engine.tokenizer.stop_ids = frozenset()
    engine.set_limits(running=1, waiting=0, memory=engine._model.backend.memory_bytes(256))
    want, steps = list(engine.generate("Hi", 30)), watched_steps(engine)
    unread, begun = engine.generate("Hi", None), engine.generate("Hi", None)
    assert not steps and next(begun) == want[0]
    while engine.stats().running:
        pass
    assert len(steps) <= AHEAD + 2
    assert list(zip(*(engine.generate("Hi", 30) for _ in range(3)), strict=True)) == [(each,) * 3 for each in want]
    assert next(begun) == want[1]
    engine.close()
    for pieces in (begun, unread):
        with pytest.raises(RuntimeError, match="closed"):
            next(pieces)
    settled(engine)


@pytest.mark.parametrize("end", ["cancel", "with", "drop"])
def test_cancelling_frees_the_cache(engine, end):
    backend, reached, over = engine._model.backend, threading.Event(), threading.Event()
    step = backend.step
    backend.step = lambda *arguments: (step(*arguments), reached.set(), over.wait())
    stream = engine.stream(some_ids(9), max_tokens=None, ignore_eos=True)
    reached.wait()
    memory = weakref.ref(stream._request.memory)
    assert engine.stats()[:3] == (1, 0, backend.memory_bytes(9))
    if end == "cancel":
        stream.cancel()
    elif end == "with":
        with stream:
            pass
    else:
        stream = None
    over.set()
    if stream:
        got = stream.result()
        assert (got.finish_reason, len(got.ids), got.usage.completion_tokens) == ("cancelled", 1, 1)
    settled(engine)
    assert engine.stats() == (0, 0, 0, 0) and memory() is None


def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path):
    table = read_tensors("llama")["model.embed_tokens.weight"].copy()
    table[0] = np.nan
    with load(copy_safetensors("llama", tmp_path, tensors={"model.embed_tokens.weight": table}), "native") as engine:
        options = EXACT | {"max_tokens": 5, "logit_bias": {0: -np.inf}}
        want = engine.complete([4, 5, 6], cache=False, **options)
        with held(engine):
            bad, good = engine.stream([4, 5, 0], **options), engine.stream([4, 5, 6], **options)
        assert_same(engine, good.result(), want)
        for _ in range(2):
            with pytest.raises(ValueError, match="logits are not finite"):
                bad.result()


@pytest.mark.parametrize("error", [MemoryError, OSError])
def test_a_step_that_fails_fails_only_its_cause(engine, error):
    options, backend = EXACT | {"max_tokens": 8}, engine._model.backend
    want, step = engine.complete(some_ids(4), **options), backend.step

    def failing(segments, keep):
        if any(segment.start == 23 for segment in segments):
            raise error("no page")
        step(segments, keep)

    backend.step = failing
    with held(engine):
        bad, good = engine.stream(some_ids(20), **options), engine.stream(some_ids(4), **options)
    assert_same(engine, good.result(), want)
    assert len([next(bad) for _ in range(4)]) == 4
    with pytest.raises(error, match="no page"):
        next(bad)


def test_requests_take_turns_if_the_system_has_less_memory_than_the_limit(engine):
    options, backend = EXACT | {"max_tokens": 12}, engine._model.backend
    wants = [engine.complete(some_ids(250, seed), **options) for seed in range(4)]
    step, refusals = backend.step, []

    def within_three_pages(segments, keep):
        lengths = {each.memory: each.memory.length for each in engine._scheduler._requests if each.memory}
        lengths |= {memory: start + count for memory, start, count in segments}
        if sum(map(backend.memory_bytes, lengths.values())) + engine.stats().cached_memory > backend.memory_bytes(768):
            refusals.append(segments)
            raise MemoryError
        step(segments, keep)

    backend.step = within_three_pages
    with held(engine):
        streams = [engine.stream(some_ids(250, seed), **options) for seed in range(4)]
    for stream, want in zip(streams, wants, strict=True):
        assert_same(engine, stream.result(), want)
    assert 1 < len(refusals) < 20


def test_closing_fails_those_that_run_and_those_that_wait(engine):
    engine.complete("a", max_tokens=1)
    engine.set_limits(running=1)
    backend = engine._model.backend
    with held(engine):
        step, backend.step = backend.step, lambda *arguments: (step(*arguments), engine.close())
        streams = [engine.stream("a", max_tokens=None, ignore_eos=True) for _ in range(3)]
    for stream in streams:
        with pytest.raises(RuntimeError, match="the engine is closed"):
            stream.result()
    with pytest.raises(RuntimeError, match="the engine is closed"):
        engine.stream("a")
    settled(engine)
    assert engine._scheduler._prefixes.size == 0


def test_an_idle_engine_has_no_thread_and_needs_no_collector():
    engine = load(fixture("llama-chat"))
    engine.complete("a", max_tokens=2)
    settled(engine)
    gc.disable()
    try:
        model, engine = weakref.ref(engine._model), None
        assert model() is None
    finally:
        gc.enable()


def test_a_signal_handler_does_not_wait_for_the_step_that_it_interrupted(engine):
    outcomes = set()

    def handler():
        try:
            outcomes.add(len(engine.complete([5], max_tokens=1).ids))
        except RuntimeError as error:
            outcomes.add("signal handler" in str(error) and "refused")

    for index in range(0, 1000, 97):
        at_bytecode(index, handler, lambda: engine.session().feed([1, 2]))
    assert outcomes == {1, "refused"}


@posix
def test_fork_and_exit_while_requests_run():
    in_new_process("""
        engine = enginecheck.load(fixture("llama-chat"), "native", threads=2, context=20_000)
        want = list(engine.generate("What is the capital of France?"))
        endless = [engine.stream([5], max_tokens=None, ignore_eos=True) for _ in range(2)]
        for _ in range(3):
            pieces = engine.generate("What is the capital of France?")
            first = next(pieces)
            if (child := os.fork()) == 0:
                signal.alarm(30)
                same = [first, *pieces] == want == list(engine.generate("What is the capital of France?"))
                os._exit(not same or engine.stats().running)
            assert os.waitpid(child, 0)[1] == 0 and [first, *pieces] == want
        """)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("lfm2", 40),
        *(pytest.param(name, 400, marks=pytest.mark.oracle) for name in ("gemma2", "lfm2", "phi3-longrope")),
    ],
)
def test_a_crowd_under_tight_limits(name, count):
    with load(fixture(name), "native", threads=1, context=600) as engine:
        base, rng = some_ids(400), random.Random(0)
        prompts = [base[: rng.choice((3, 14, 140, 250, 300))] + some_ids(rng.randint(1, 9), seed) for seed in range(12)]
        options = EXACT | {"max_tokens": 9}
        wants = [engine.complete(prompt, cache=False, **options) for prompt in prompts]
        engine.set_limits(memory=3 * engine._model.backend.memory_bytes(512), running=4, waiting=2, prefixes=5)

        def client(number):
            try:
                stream = engine.stream(prompts[number % 12], **options)
            except Busy:
                return
            if number % 5 == 0:
                next(stream)
                stream.cancel()
                assert (ids := stream.result().ids) == wants[number % 12].ids[: len(ids)]
            else:
                assert_same(engine, stream.result(), wants[number % 12])
            return stream.result().usage.cached_tokens

        with ThreadPoolExecutor(6) as pool:
            cached = list(pool.map(client, range(count)))
        assert any(cached)
        settled(engine)
        assert engine.stats()[:3] == (0, 0, 0) and len(engine._scheduler._prefixes) <= 5
