"""The kernels that work on each row alone, against their formulas in float64."""

import math

import numpy as np
import pytest

from enginecheck.engine import calls
from enginecheck.engine.backends.base import Segment
from tests.engine.backends.native.bench import assert_close


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


FUNCTIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: x * (x > 0),
    "relu2": lambda x: x * x * (x > 0),
    "sigmoid": sigmoid,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "sqrt_softplus": lambda x: np.sqrt(np.logaddexp(x, 0)),
    "tanh": np.tanh,
    "softcap": lambda x: 1.5 * np.tanh(x / 1.5),
    "swish": lambda x: x * sigmoid(1.5 * x),
    "clamp": lambda x: np.where(x < 1.5, 1.5, np.where(x > 7, 7, x)),
}


@pytest.mark.parametrize("function", calls.Activation.__args__)
def test_activation(bench, function):
    sizes = np.concatenate([np.geomspace(1e-12, 1e15, 500), np.linspace(0, 12, 1001)]).astype(np.float32)
    values = np.stack([sizes, -sizes, np.full_like(sizes, np.nan)])
    x, times, out = bench.buffers(1501, 1501, 1501)
    with np.errstate(invalid="ignore"):
        want = FUNCTIONS[function](values.astype(np.float64))
    # Far out in a tail the value is steep in x, so that x's own rounding shows there.
    tolerances = {"rtol": 5e-7, "atol": 4e-8 if function in ("gelu", "gelu_tanh", "swish") else 1e-30}
    got = bench.run(calls.Activate(out, x, function, 1.5, 7), {x: values})
    np.testing.assert_allclose(got, want, **tolerances)
    factors = bench.normal(3, 1501)
    scaled = bench.run(calls.Activate(out, x, function, 1.5, 7, times), {x: values, times: factors})
    np.testing.assert_array_equal(scaled, got * factors)


def test_clamp_with_an_infinite_bound(bench):
    x, out = bench.buffers(3, 3)
    got = bench.run(calls.Activate(out, x, "clamp", -math.inf, 2), {x: [[-1e30, 1, 5]]})
    np.testing.assert_array_equal(got, np.float32([[-1e30, 1, 2]]))


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("size", "weighted"), [(3, True), (37, False), (2048, True)])
def test_normalize(bench, centered, size, weighted):
    x, out = bench.buffers(2 * size, 2 * size)
    rows, gain, bias = bench.normal(9, 2 * size) + 1, bench.normal(2 * size), bench.normal(2 * size)
    runs = rows.astype(np.float64).reshape(9, 2, size)
    runs -= runs.mean(-1, keepdims=True) * centered
    want = (runs / np.sqrt((runs**2).mean(-1, keepdims=True) + 0.25)).reshape(9, -1)
    call = calls.Normalize(out, x, size, 0.25, centered, *((gain, bias) if weighted else (None, None)))
    assert_close(bench.run(call, {x: rows}), want * gain + bias if weighted else want)


@pytest.mark.parametrize("op", ["add", "mul"])
@pytest.mark.parametrize("width", [33, 3, 1])
def test_combine(bench, op, width):
    x, y, out = bench.buffers(33, width, 33)
    a, b = bench.normal(5, 33), bench.normal(5, width)
    wide = np.repeat(b, 33 // width, axis=1)
    got = bench.run(calls.Combine(out, x, y, op), {x: a, y: b})
    np.testing.assert_array_equal(got, a + wide if op == "add" else a * wide)


def test_affine(bench):
    x, out = bench.buffers(19, 19)
    rows, scale, shift = bench.normal(3, 19), bench.normal(19), bench.normal(19)
    for constants, want in [((scale, shift), rows * scale + shift), ((scale, None), rows * scale)]:
        np.testing.assert_array_equal(bench.run(calls.Affine(out, x, *constants), {x: rows}), want)
    np.testing.assert_array_equal(bench.run(calls.Affine(out, x, None, shift), {x: rows}), rows + shift)


def test_gather(bench):
    a, b, out = bench.buffers(3, 2, 4)
    inputs = {a: [[0, 1, 2], [5, 6, 7]], b: [[3, 4], [8, 9]]}
    assert bench.run(calls.Gather(out, (a, b), np.int32([4, 0, 3, 2])), inputs).tolist() == [[4, 0, 3, 2], [9, 5, 8, 7]]
    assert bench.run(calls.Gather(out, (b,), np.int32([1, 1, 0, 1])), inputs).tolist() == [[4, 4, 3, 4], [9, 9, 8, 9]]


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(("size", "n"), [(32, 16), (27, 11)])
def test_rotate(bench, adjacent, size, n):
    x, out, table = bench.buffers(3 * size, 3 * size, 2 * n)
    rows, angles = bench.normal(5, 3 * size), bench.normal(5, n).astype(np.float64)
    want = rows.astype(np.float64).reshape(5, 3, size)
    for i in range(n):
        a, b = (2 * i, 2 * i + 1) if adjacent else (i, i + n)
        turned = (want[..., a] + 1j * want[..., b]) * np.exp(1j * angles[:, i, None])
        want[..., a], want[..., b] = turned.real, turned.imag
    inputs = {x: rows, table: np.hstack([np.cos(angles), np.sin(angles)])}
    assert_close(bench.run(calls.Rotate(out, x, table, size, adjacent), inputs), want)


@pytest.mark.parametrize("width", [1, 5, 67])
def test_softmax(bench, width):
    x, out = bench.buffers(width, width)
    rows = bench.normal(3, width) * 4 + np.float32([[0], [500], [-500]])
    weights = np.exp(rows.astype(np.float64))
    assert_close(bench.run(calls.Softmax(out, x), {x: rows}), weights / weights.sum(1, keepdims=True))


@pytest.mark.parametrize(("groups", "keep", "top"), [(1, 1, 1), (4, 2, 2), (6, 2, 1), (4, 4, 6)])
def test_route_with_many_ties(bench, groups, keep, top):
    (scores,), (out,) = bench.buffers(24), bench.buffers(5, integer=True)
    rows, bias = bench.random.integers(-4, 3, (40, 24)), bench.random.integers(-2, 2, 24).astype(np.float32)
    want, size = [], 24 // groups
    for row in rows + bias:
        kept = sorted(range(groups), key=lambda g: -sum(sorted(row[g * size : (g + 1) * size])[-top:]))[:keep]
        want.append(sorted((i for i in range(24) if i // size in kept), key=lambda i: -row[i])[:5])
    assert bench.run(calls.Route(out, scores, bias, groups, keep, top), {scores: rows}).tolist() == want


@pytest.mark.parametrize("groups", [1, 2])
def test_route_ranks_nan_lowest(bench, groups):
    (scores,), (out,) = bench.buffers(4), bench.buffers(2, integer=True)
    rows = [[np.nan] * 4, [np.nan, np.nan, -5, np.inf], [np.nan, -np.inf, np.nan, 0]]
    got = bench.run(calls.Route(out, scores, None, groups), {scores: rows})
    assert got.tolist() == [[0, 1], [3, 2], [3, 0 if groups == 1 else 2]]


def test_pick(bench):
    (x, out), (ids,) = bench.buffers(4, 2), bench.buffers(2, integer=True)
    inputs = {x: [[1, 2, 3, 4], [5, 6, 7, 8]], ids: [[3, 2], [0, 0]]}
    assert bench.run(calls.Pick(out, x, ids, False), inputs).tolist() == [[4, 3], [5, 5]]
    assert_close(bench.run(calls.Pick(out, x, ids, True, 1), inputs), [[4 / 8, 3 / 8], [5 / 11, 5 / 11]])


def test_sparse_mix(bench):
    (x, out), (ids,) = bench.buffers(4, 2), bench.buffers(2, integer=True)
    inputs = {x: [[4, 3, 1, 2.5], [-1, -1.2, -4, -1.3], [0, 0, 0, 0]], ids: [[0, 1], [0, 1], [0, 1]]}
    gaps = [[[0, -1], [0, -0.5]], [[0, -0.2, -0.3], [0, -0.1]], [[0] * 4, [0] * 3]]
    want = [[1 / np.exp(near).sum() for near in row] for row in gaps]
    assert_close(bench.run(calls.SparseMix(out, x, ids, 0.3), inputs), want)


@pytest.mark.parametrize("eps", [-1e-6, -0.3, 0.3])
def test_xielu(bench, eps):
    x, out = bench.buffers(203, 203)
    values = np.float32([[*np.linspace(-10, 10, 201), -200, 200]])
    wide = values.astype(np.float64)
    want = 0.5 * wide + np.where(wide > 0, 0.8 * wide**2, 0.7 * (np.expm1(np.minimum(wide, eps)) - wide))
    got = bench.run(calls.Xielu(out, x, 0.8, 0.7, 0.5, eps), {x: values})
    np.testing.assert_allclose(got, want, rtol=2e-6, atol=1e-6)


def test_round_int8(bench):
    x, out = bench.buffers(5, 5)
    rows = [[-254, 1, 3, 5, 100.9], [0.5, 1.5, -2.5, 126.6, 127], [0] * 5]
    want = [[-254, 0, 4, 4, 100], [0, 2, -2, 127, 127], [0] * 5]
    assert bench.run(calls.RoundInt8(out, x), {x: rows}).tolist() == want


def test_mix(bench):
    x, weights, out = bench.buffers(3 * 21, 3, 21)
    rows, shares = bench.normal(4, 3, 21), bench.normal(4, 3)
    inputs = {x: rows.reshape(4, -1), weights: shares}
    assert_close(bench.run(calls.Mix(out, x, weights), inputs), np.einsum("tjw,tj->tw", rows, shares, dtype=float))
    assert_close(bench.run(calls.Mix(out, x, None), inputs), rows.sum(1, dtype=float))


@pytest.mark.parametrize(("keep", "rows"), [("all", [0, 1, 2, 3, 4, 5]), ("last", [1, 2, 5]), ("none", [])])
@pytest.mark.parametrize("format", ["F32", "IQ1_M"])
def test_later_calls_see_only_the_kept_rows(bench, keep, rows, format):
    matrix, values = bench.matrix(format, 5, 256)
    x, kept, out = bench.buffers(256, 256, 5)
    backend = bench.build(calls.KeepRows(kept, x), calls.MatMul(kept, (calls.Product(out, matrix),)), tokens=6)
    backend.array(x)[:] = bench.normal(6, 256)
    backend.array(out)[:] = 7
    backend.step([Segment(backend.memory(), 0, count) for count in (2, 1, 3)], keep)
    np.testing.assert_allclose(backend.array(out)[: len(rows)], backend.array(x)[rows] @ values.T, atol=1e-4)
    assert (backend.array(out)[len(rows) :] == 7).all()
