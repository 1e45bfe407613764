"""The kernels of sparse_calls.py, against their formulas in float64."""

import numpy as np
import pytest

from enginecheck.engine import calls, sparse_calls
from tests.engine.backends.native.bench import assert_close, feed, feed_together


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def whole_numbers(bench, *shape):
    """Their products are exact, so that every backend has the same ties."""
    return bench.random.integers(-2, 3, shape).astype(np.float32)


def selection(bench, heads, size, top, ratio, tokens):
    (q, weights, k), (out,) = bench.buffers(heads * size, heads, size), bench.buffers(top, integer=True)
    call = sparse_calls.Select(out, q, weights, k, bench.cache(1, size, 0, False, ratio))
    return call, {each: whole_numbers(bench, tokens, each.width) for each in (q, weights, k)}


def best_entries(call, inputs, position):
    ratio, top = call.cache.ratio, call.out.width
    keys, q = inputs[call.k][ratio - 1 : position + 1 : ratio], inputs[call.q][position].reshape(-1, call.k.width)
    scores = np.maximum(keys @ q.T, 0) @ inputs[call.weights][position]
    return [*np.argsort(-scores, kind="stable").tolist(), *[-1] * top][:top]


@pytest.mark.parametrize(("size", "top", "ratio"), [(70, 5, 3), (3, 40, 1)])
def test_select_over_pages(bench, size, top, ratio):
    call, inputs = selection(bench, 3, size, top, ratio, 270)
    got = feed(bench.build(call, tokens=130), inputs, call.out, [2, 1, 130, 122, 1, 1, 13])
    assert got.tolist() == [best_entries(call, inputs, position) for position in range(270)]


@pytest.mark.oracle
def test_select_among_more_entries_than_it_scores_at_once(bench, native):
    call, inputs = selection(bench, 2, 3, 50, 1, 4200)
    got = feed(bench.build(call, tokens=200), inputs, call.out, [200] * 21)
    assert got[4090:].tolist() == [best_entries(call, inputs, position) for position in range(4090, 4200)]


def test_select_ranks_nan_lowest(bench):
    call, inputs = selection(bench, 1, 1, 3, 1, 4)
    inputs = dict(zip(inputs, ([[1]] * 4, [[1]] * 4, [[np.nan], [1], [-1], [2]]), strict=True))
    assert bench.run(call, inputs).tolist() == [[0, -1, -1], [1, 0, -1], [1, 2, 0], [3, 1, 2]]


def attended(call, inputs, position):
    cache = call.cache or call.recent_cache
    seen = [*inputs[call.recent][max(position + 1 - call.window, 0) : position + 1]] if call.recent else []
    if call.cache:
        entries = inputs[call.entries][cache.ratio - 1 : position + 1 : cache.ratio]
        runs = {*inputs[call.picks][position], len(entries) // call.group} if call.picks else range(len(entries))
        seen += [entry for index, entry in enumerate(entries) if index // call.group in runs]
    rows = np.array(seen, np.float64).reshape(len(seen), cache.heads, -1).repeat(call.heads // cache.heads, 1)
    keys = rows[..., : cache.key_size]
    values = rows[..., cache.key_size :] if cache.value_size else keys[..., : call.out.width // call.heads]
    scores = np.einsum("hs,jhs->jh", inputs[call.q][position].reshape(call.heads, -1), keys) * call.scale
    weights = softmax(scores if call.sinks is None else np.vstack([scores, call.sinks]), 0)[: len(seen)]
    return np.einsum("jh,jhs->hs", weights, values)


CASES = {
    "picked latents": {"heads": 9, "sizes": (1, 70, 0), "out": 37, "top": 35},
    "picked runs of each head": {"heads": 4, "sizes": (2, 5, 3), "out": 3, "top": 3, "group": 4},
    "a window alone": {"window": 34, "ratio": 0},
    "a window and every entry": {"window": 5, "ratio": 3},
    "a window and picked entries": {"window": 1 << 40, "ratio": 2, "top": 4},
    "entries longer than a page": {"window": 2, "ratio": 260},
}


def attention(bench, tokens, heads=2, sizes=(1, 6, 0), out=6, top=0, group=1, window=0, ratio=1):
    width = sizes[0] * sum(sizes[1:])
    q, entries, recent, result = bench.buffers(heads * sizes[1], width, width, heads * out)
    options = {"entries": entries, "cache": bench.cache(*sizes, False, ratio)} if ratio else {}
    if window:
        options |= {"recent": recent, "recent_cache": bench.cache(*sizes), "window": window}
        options |= {"sinks": bench.normal(heads)}
    (picks,) = bench.buffers(top, integer=True) if top else (None,)
    options = {"entries": None, "cache": None, "picks": picks, "group": group} | options
    sessions = [{each: bench.normal(count, each.width) for each in (q, entries, recent)} for count in tokens]
    for inputs, count in zip(sessions, tokens, strict=True) if picks else ():
        runs = (bench.random.permutation(length // ratio // group) for length in range(1, count + 1))
        inputs[picks] = np.array([[*each, *[-1] * top][:top] for each in runs])
    return sparse_calls.SparseAttend(result, q, heads, 0.3, **options), sessions


@pytest.mark.parametrize("name", CASES)
def test_sparse_attention_of_two_sessions(bench, name):
    call, sessions = attention(bench, (265, 9), **CASES[name])
    steps = [[1, 3], [125, 0], [128, 1], [1, 1], [9, 0], [1, 4]]
    results = feed_together(bench.build(call, tokens=130), sessions, call.out, steps)
    for got, inputs in zip(results, sessions, strict=True):
        rows = [*range(9), *range(40, len(got), 31), *range(253, len(got))]
        assert_close(got[rows], [attended(call, inputs, position) for position in rows], 5e-6)


def test_sparse_attention_over_a_float16_cache(bench, native):
    call, (inputs,) = attention(bench, (40,), sizes=(2, 21, 3), out=3, window=5, ratio=3)
    x, product = bench.buffers(32, 4)
    quantised = calls.MatMul(x, (calls.Product(product, bench.matrix("Q8_0", 4, 32)[0]),))
    got = feed(bench.build(quantised, call, tokens=32), inputs, call.out, [31, 1, 8])
    rounded = inputs | {each: inputs[each].astype(np.float16) for each in (call.entries, call.recent)}
    want = [attended(call, rounded, position) for position in range(40)]
    assert_close(got, want, 5e-6)


@pytest.mark.parametrize(("size", "parts", "ratio"), [(131, 2, 4), (5, 1, 7), (3, 2, 1)])
def test_compress(bench, size, parts, ratio):
    (x, gates, out), bias = bench.buffers(parts * size, parts * size, size), bench.normal(ratio, parts * size)
    call = sparse_calls.Compress(out, x, gates, bias, ratio, bench.state(3 * parts * size))
    sessions = [{x: bench.normal(count, x.width), gates: 3 * bench.normal(count, x.width) - 200} for count in (19, 9)]
    results = feed_together(bench.build(call), sessions, out, [[1, 3], [2, 0], [1, 1], [14, 1], [1, 4]])
    for got, inputs in zip(results, sessions, strict=True):
        scores, want = (inputs[gates] + np.resize(bias, inputs[gates].shape)).astype(np.float64), []
        for position in range(len(got)):
            first = position - position % ratio
            places = [np.s_[first : position + 1, -size:], np.s_[max(first - ratio, 0) : first, :size]][:parts]
            weights, values = (np.vstack([each[place] for place in places]) for each in (scores, inputs[x]))
            want.append((softmax(weights, 0) * values).sum(0))
        assert_close(got, want)


@pytest.mark.parametrize(("size", "iterations"), [(4, 20), (5, 2), (17, 1)])
def test_sinkhorn(bench, size, iterations):
    (x, out), rows = bench.buffers(size * size, size * size), 3 * bench.normal(3, size * size) + 100
    want = softmax(rows.reshape(3, size, size).astype(np.float64)) + 0.01
    want /= want.sum(1, keepdims=True) + 0.01
    for _ in range(iterations - 1):
        want /= want.sum(2, keepdims=True) + 0.01
        want /= want.sum(1, keepdims=True) + 0.01
    assert_close(bench.run(sparse_calls.Sinkhorn(out, x, size, iterations, 0.01), {x: rows}), want)


def test_mix_streams(bench):
    out, *buffers = bench.buffers(3 * 19, 3 * 19, 9, 19, 3)
    x, weights, y, gates = rows = [bench.normal(5, each.width) for each in buffers]
    want = np.einsum("tij,tis->tjs", weights.reshape(5, 3, 3), x.reshape(5, 3, 19)) + gates[..., None] * y[:, None]
    assert_close(bench.run(sparse_calls.MixStreams(out, *buffers), dict(zip(buffers, rows, strict=True))), want)


def test_lookup_ids(bench):
    (ids, out), table = bench.buffers(1, 3, integer=True), bench.random.integers(0, 400, (7, 3), np.int32)
    assert (bench.run(sparse_calls.LookupIds(out, ids, table), {ids: [[6], [0], [6]]}) == table[[6, 0, 6]]).all()
