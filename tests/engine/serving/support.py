"""Checks that every model must pass on every backend, and a way to hold the scheduler still."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from enginecheck.engine.serving.drafting import Lookup, StepCosts
from tests.support import RECURRENT_TOLERANCE, relative_error

EXACT = {"ignore_eos": True, "logprobs": 5, "temperature": 1.0, "seed": 3}


@contextmanager
def held(engine):
    """No step begins within this block, so that the requests made in it arrive together."""
    inside, over = threading.Event(), threading.Event()
    thread = threading.Thread(target=engine._model.locked, args=[lambda _: (inside.set(), over.wait())])
    thread.start()
    inside.wait()
    try:
        yield
    finally:
        over.set()
        thread.join()


def watched_steps(engine):
    """A list that gets each step, as the (start, count) of its segments."""
    backend, steps = engine._model.backend, []
    step = backend.step

    def watching(segments, keep):
        step(segments, keep)
        steps.append([segment[1:] for segment in segments])

    backend.step = watching
    return steps


def assert_same(engine, got, want):
    """Two completions with logprobs. The native kernels give the same bits in any step; others round by its shape."""
    assert got.ids == want.ids
    values = [[top.logprob for token in each.logprobs for top in token.top] for each in (got, want)]
    assert relative_error(*values) <= (0 if engine.backend == "native" else RECURRENT_TOLERANCE)


def assert_forks_and_truncates(engine, want):
    """Against the cached decoding that transformers recorded. Its ids pass every window and threshold."""
    ids, prefix = want.ids, want.prefix

    def go_on(session, end):
        for length in range(session.length, end):
            got = session.feed([ids[length]])
            assert relative_error(got, want.decoded[length + 1 - prefix]) < RECURRENT_TOLERANCE, length

    session = engine.session()
    session.feed(ids[:prefix] + ids[prefix:][::-1])
    session.truncate(prefix)  # inside a feed
    go_on(session, 20)
    fork = session.fork()
    fork.feed(ids[:3])
    go_on(session, 22)
    fork.truncate(19)
    again = fork.fork()
    session.truncate(prefix + 1)
    for each in (session, fork, again):
        go_on(each, each.length + 2)


def assert_requests_are_independent(engine, ids, tokens=4):
    """Whatever shares its steps or has left a prefix, a request gets the logits that a session of its own does."""
    options = EXACT | {"max_tokens": tokens}
    half = len(ids) // 2
    first = engine.complete(ids[:-4], **options)
    prompts = [[*ids[:-4], *first.ids, 3], ids, ids[:half], ids[:half] + ids[::-1][:half]]
    with held(engine):
        streams = [engine.stream(prompt, **options) for prompt in prompts]
    results = [stream.result() for stream in streams]
    for prompt, got in zip(prompts, results, strict=True):
        session, want = engine.session(), []
        for fed in (prompt, *([token] for token in got.ids[:-1])):
            logits = session.feed(fed)
            shifted = logits - logits.max()
            want.append(np.sort(shifted)[:-6:-1].astype(np.float64) - np.log(np.exp(shifted).sum(dtype=np.float64)))
        error = relative_error([[top.logprob for top in token.top] for token in got.logprobs], want)
        assert error <= (0 if engine.backend == "native" else RECURRENT_TOLERANCE), prompt
    if engine._model.ropes == (None, (), None):
        assert results[0].usage.cached_tokens == len(prompts[0]) - 2
        assert results[1].usage.cached_tokens >= len(ids) - 12
    return results


def drafting_from(monkeypatch, sequence, wrong=()):
    """Every draft is as long as it may be, and continues this sequence, except at the `wrong` positions."""
    ids = np.array([(token + 1) % 3 if at in wrong else token for at, token in enumerate(sequence)], np.int32)
    monkeypatch.setattr(Lookup, "chances", lambda _, most: [1.0] * most)
    monkeypatch.setattr(Lookup, "draft", lambda self, count: np.resize(ids[len(self._ids) :], count))
    monkeypatch.setattr(StepCosts, "counts", lambda _, chances, room: [len(each) for each in chances])


def assert_drafts_change_nothing(engine, monkeypatch, prompt, **options):
    """With drafts that are mostly right. Gives the rows of each step after the prompt."""
    want = engine.complete(prompt, draft=False, cache=False, **options)
    length = want.usage.prompt_tokens
    with monkeypatch.context() as patch:
        drafting_from(patch, [0] * length + list(want.ids), [length + at for at in (3, 4, 9, 30, 31, 60)])
        steps = watched_steps(engine)
        got = engine.complete(prompt, cache=engine.backend == "native", **options)
    del engine._model.backend.step
    assert replace(got, usage=replace(got.usage, cached_tokens=0)) == want
    return [count for ((start, count),) in steps if start >= length]
