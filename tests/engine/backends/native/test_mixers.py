"""The kernels with a cache or a state, against their definitions in float64."""

from dataclasses import replace

import numpy as np
import pytest

from enginecheck.engine import calls
from enginecheck.engine.backends.base import Segment
from tests.engine.backends.native.bench import assert_close, feed, feed_together

STEPS = [[5, 0], [1, 9], [0, 1], [13, 2], [1, 8]]  # two sessions of 20 tokens


def attention(call, inputs, positions=None, cached=np.float32):
    shared, length = call.cache.heads, len(inputs[call.q])
    q = inputs[call.q].astype(np.float64).reshape(length, call.heads, -1)
    k, v = (inputs[each].astype(cached).astype(np.float64).reshape(length, shared, -1) for each in (call.k, call.v))
    rows = []
    for p in positions or range(length):
        j = np.arange(p + 1 if call.causal else length)
        j = j[abs(p - j) < call.window] if call.window else j
        j = j[j // call.chunk == p // call.chunk] if call.chunk else j
        source = np.arange(call.heads) // (call.heads // shared)
        s = call.scale * np.einsum("hd,jhd->hj", q[p], k[j][:, source])
        if call.buckets is not None:
            b = call.buckets[call.reach + (j - p).clip(-call.reach, call.reach)]
            of_query, of_key = (
                inputs[each].reshape(length, call.heads, -1) for each in (call.query_bias, call.key_bias)
            )
            s = s + (call.bias[b] + of_query[p].T[b] + of_key[j, :, b]).T
        s = call.softcap * np.tanh(s / call.softcap) if call.softcap else s
        weights = np.exp(s if call.slopes is None else s + np.outer(call.slopes, -abs(j - p)))
        totals = weights.sum(1) + (0 if call.sinks is None else np.exp(call.sinks.astype(np.float64)))
        rows.append(np.einsum("hj,jhd->hd", weights, v[j][:, source]) / totals[:, None])
    return np.array(rows)


def attend(bench, heads, shared, key_size, value_size, **options):
    buffers = bench.buffers(heads * value_size, heads * key_size, shared * key_size, shared * value_size)
    return calls.Attend(*buffers, bench.cache(shared, key_size, value_size), heads, key_size**-0.5, **options)


def random_inputs(bench, length, *buffers):
    return {buffer: bench.normal(length, buffer.width) for buffer in buffers}


@pytest.mark.parametrize("length", [1, 17, 301])
def test_attention_without_a_mask(bench, length):
    call = attend(bench, 3, 3, 10, 10, causal=False)
    inputs = random_inputs(bench, length, call.q, call.k, call.v)
    got = feed(bench.build(call, tokens=length), inputs, call.out, [length])
    assert_close(got, attention(call, inputs))


@pytest.mark.parametrize(
    "options", [{"window": 40}, {"chunk": 70}, {"slopes": np.float32([0.5, 0.1, 0.01])}], ids="-".join
)
def test_attention_on_both_sides_with_buckets(bench, options):
    of_query, of_key = bench.buffers(3 * 5, 3 * 5)
    table = np.arange(61, dtype=np.int32) % 5
    relative = {"buckets": table, "reach": 30, "bias": bench.normal(5, 3), "query_bias": of_query, "key_bias": of_key}
    call = attend(bench, 3, 3, 10, 10, causal=False, **relative, **options)
    inputs = random_inputs(bench, 270, call.q, call.k, call.v, of_query, of_key)
    assert_close(feed(bench.build(call, tokens=270), inputs, call.out, [270]), attention(call, inputs))


@pytest.mark.parametrize("window", [0, 9])
def test_attention_within_spans(bench, window):
    """Blocks that see only themselves, of which one crosses a page; then rows that see back, and some ahead."""
    call = attend(bench, 4, 2, 8, 8, window=window, span=bench.buffers(2, integer=True)[0])
    inputs, p = random_inputs(bench, 300, call.q, call.k, call.v), np.arange(300)
    first = np.minimum(p // 50 * 50, 250)
    last = np.where(p < 270, np.minimum(first + 49, 269), np.where(p // 10 == 28, 289, p))
    got = feed(bench.build(call, tokens=300), inputs | {call.span: np.stack([first, last], 1)}, call.out, [100, 199, 1])
    q = inputs[call.q].reshape(300, 4, 8).astype(np.float64)
    k, v = (inputs[each].reshape(300, 2, 8).repeat(2, axis=1) for each in (call.k, call.v))
    seen = (p >= first[:, None]) & (p <= last[:, None]) & (p[:, None] - p < (window or 300))
    weights = np.exp(call.scale * np.einsum("thd,jhd->htj", q, k)) * seen
    assert_close(got, np.einsum("htj,jhd->thd", weights / weights.sum(-1, keepdims=True), v).reshape(300, -1))


def check_sessions(bench, call, sessions, want):
    results = feed_together(bench.build(call), sessions, call.out, STEPS)
    for inputs, got in zip(sessions, results, strict=True):
        assert_close(got, want(inputs))


VARIANTS = [
    {},
    {"window": 1},
    {"window": 7},
    {"window": 10**12},
    {"chunk": 6},
    {"window": 4, "chunk": 9},
    {"softcap": 0.75},
    {"sinks": np.float32([-1, 0, 1, 2, 3, -np.inf])},
    {"slopes": np.float32([1, 0.5, 0.25, 0.1, 0, 0.01]), "softcap": 2, "sinks": np.float32([0, 1, 0, 1, 2, 0])},
]


@pytest.mark.parametrize("options", VARIANTS, ids=lambda options: "-".join(options) or "plain")
def test_attention_variant(bench, options):
    call = attend(bench, 6, 2, 11, 19, **options)
    sessions = [random_inputs(bench, 20, call.q, call.k, call.v) for _ in range(2)]
    check_sessions(bench, call, sessions, lambda inputs: attention(call, inputs))


@pytest.mark.parametrize("shape", [(2, 2, 32, 32), (7, 1, 16, 5), (50, 1, 3, 2)])
def test_attention_shape(bench, shape):
    call = attend(bench, *shape)
    sessions = [random_inputs(bench, 20, call.q, call.k, call.v) for _ in range(2)]
    check_sessions(bench, call, sessions, lambda inputs: attention(call, inputs))


@pytest.mark.parametrize("options", [{}, {"window": 270}, {"chunk": 260}, VARIANTS[-1]], ids=lambda o: "-".join(o))
def test_attention_as_the_cache_grows(bench, way, options):
    call = attend(bench, 6, 2, 8, 8, **options)
    inputs = random_inputs(bench, 560, call.q, call.k, call.v)
    backend = bench.build(call, tokens=256)
    got = feed(backend, inputs, call.out, [100, 155, 1, 1, 1, 250, 7, 1, 43, 1])
    positions = [*range(0, 560, 13), 255, 256, 257, 511, 512, 515]
    assert_close(got[positions], attention(call, inputs, positions))
    if way != "numpy":
        np.testing.assert_array_equal(got, feed(backend, inputs, call.out, [256, 256, 48]))


def test_one_token_after_thousands(bench):
    filling = attend(bench, 2, 1, 4, 4, window=1)
    call = replace(filling, window=0)
    inputs = random_inputs(bench, 8600, call.q, call.k, call.v)
    # A step that keeps no rows ends at KeepRows, which spares it the full attention.
    sequence = filling, calls.KeepRows(*bench.buffers(1, 1)), replace(call, k=None, v=None)
    backend = bench.build(*sequence, tokens=8599)
    memory = backend.memory()
    for start, count, keep in ((0, 8599, "none"), (8599, 1, "all")):
        for buffer, rows in inputs.items():
            backend.array(buffer)[:count] = rows[start : start + count]
        backend.step([Segment(memory, start, count)], keep)
    assert_close(backend.array(call.out)[:1], attention(call, inputs, [8599]))


def test_attention_over_a_cache_that_another_call_filled(bench):
    first = attend(bench, 4, 2, 8, 8)
    q, out = bench.buffers(32, 32)
    second = replace(first, q=q, out=out, window=5)
    inputs = random_inputs(bench, 12, first.q, first.k, first.v, q)
    backend = bench.build(attend(bench, 1, 1, 3, 3), first, replace(second, k=None, v=None))
    assert_close(feed(backend, inputs, out, [8, 1, 3]), attention(second, inputs))


def test_the_cache_is_float16_beside_quantised_matrices(bench, way):
    call = attend(bench, 4, 2, 13, 21)
    x, out = bench.buffers(32, 4)
    backend = bench.build(calls.MatMul(x, (calls.Product(out, bench.matrix("Q8_0", 4, 32)[0]),)), call, tokens=256)
    inputs = random_inputs(bench, 270, call.q, call.k, call.v)
    inputs[call.v][:3] *= np.float32([[1e-6], [1e-4], [1e4]])
    want = attention(call, inputs, [0, 1, 2, 100, 255, 268, 269], np.float32 if way == "numpy" else np.float16)
    assert_close(feed(backend, inputs, call.out, [256, 13, 1])[[0, 1, 2, 100, 255, 268, 269]], want)


def test_nan_in_a_key_reaches_the_output(bench):
    call = attend(bench, 1, 1, 4, 4)
    inputs = random_inputs(bench, 6, call.q, call.k, call.v)
    inputs[call.k][3, 1] = np.nan
    assert np.isnan(feed(bench.build(call), inputs, call.out, [5, 1])).all(1).tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize(("n", "width", "biased"), [(4, 531, True), (3, 16, False), (1, 5, True)])
def test_convolve(bench, n, width, biased):
    x, out = bench.buffers(width, width)
    taps, bias = bench.normal(n, width), bench.normal(width)
    bench.state(3)  # so that the next one does not start at zero

    def want(inputs):
        columns = [np.convolve(inputs[x][:, c].astype(np.float64), taps[::-1, c])[:20] for c in range(width)]
        return np.transpose(columns) + bias * biased

    call = calls.Convolve(out, x, taps, bias if biased else None, bench.state((n - 1) * width))
    check_sessions(bench, call, [random_inputs(bench, 20, x) for _ in range(2)], want)


@pytest.mark.parametrize(("keys", "values", "decays"), [(5, 3, 1), (16, 43, 1), (32, 64, 1), (5, 3, 5), (37, 4, 37)])
def test_delta_rule(bench, keys, values, decays):
    out, q, k, v, decay, beta = bench.buffers(6 * values, 2 * keys, 2 * keys, 6 * values, 6 * decays, 6)
    sessions = [random_inputs(bench, 20, q, k, v, decay, beta) for _ in range(2)]
    for inputs in sessions:
        inputs[k] /= keys**0.5
        inputs[decay], inputs[beta] = -np.abs(inputs[decay]) / 4, np.abs(inputs[beta]) / 3

    def want(inputs):
        result = np.zeros((20, 6, values))
        for h in range(6):
            state = np.zeros((keys, values))
            for t in range(20):
                key, value = inputs[k][t].reshape(2, -1)[h // 3], inputs[v][t].reshape(6, -1)[h]
                state *= np.exp(inputs[decay][t].reshape(6, -1, 1)[h].astype(np.float64))
                state += np.outer(key, inputs[beta][t, h] * (value - key @ state))
                result[t, h] = inputs[q][t].reshape(2, -1)[h // 3] @ state
        return result

    check_sessions(bench, calls.DeltaRule(out, q, k, v, decay, beta, 2, bench.state(6 * keys * values)), sessions, want)


@pytest.mark.parametrize(("size", "width"), [(5, 3), (16, 43)])
def test_scan(bench, size, width):
    out, x, dt, b, c = bench.buffers(6 * size, 6 * size, 6, 2 * width, 2 * width)
    a, d = -np.abs(bench.normal(6)), bench.normal(6)
    sessions = [random_inputs(bench, 20, x, dt, b, c) for _ in range(2)]
    for inputs in sessions:
        inputs[dt] = np.abs(inputs[dt])

    def want(inputs):
        """The scan unrolled: token t gets each earlier token s, decayed over the steps between them."""
        steps, xs = inputs[dt].astype(np.float64), inputs[x].reshape(20, 6, size)
        bs, cs = (inputs[each].reshape(20, 2, width).repeat(3, axis=1) for each in (b, c))
        elapsed = steps.cumsum(0)[:, None] - steps.cumsum(0)
        decays = np.exp(a * elapsed) * np.tri(20)[..., None]
        return np.einsum("tsh,sh,shp,shn,thn->thp", decays, steps, xs, bs, cs, optimize=True) + d[:, None] * xs

    check_sessions(bench, calls.Scan(out, x, dt, b, c, a, d, 2, bench.state(6 * size * width)), sessions, want)


@pytest.mark.parametrize(("heads", "size", "width", "groups"), [(260, 1, 3, 1), (4, 3, 37, 2)])
def test_scan_with_a_rate_for_each_column(bench, heads, size, width, groups):
    out, x, dt, b, c = bench.buffers(heads * size, heads * size, heads, groups * width, groups * width)
    a, d = -np.abs(bench.normal(heads, width)), bench.normal(heads)
    sessions = [random_inputs(bench, 20, x, dt, b, c) for _ in range(2)]
    for inputs in sessions:
        inputs[dt] = np.abs(inputs[dt])

    def want(inputs):
        steps, xs = inputs[dt].astype(np.float64), inputs[x].reshape(20, heads, size)
        bs, cs = (inputs[each].reshape(20, groups, width).repeat(heads // groups, axis=1) for each in (b, c))
        elapsed = (steps.cumsum(0)[:, None] - steps.cumsum(0)).clip(0)
        decays = np.exp(a * elapsed[..., None]) * np.tri(20)[..., None, None]
        return np.einsum("tshn,sh,shp,shn,thn->thp", decays, steps, xs, bs, cs) + d[:, None] * xs

    call = calls.Scan(out, x, dt, b, c, a, d, groups, bench.state(heads * size * width), by_column=True)
    check_sessions(bench, call, sessions, want)
