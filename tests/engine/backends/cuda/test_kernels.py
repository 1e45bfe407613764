"""The kernels' definitions, as the other backends are held to them, and the shapes at which launches change."""

from dataclasses import replace

import numpy as np
import pytest

from enginecheck.engine import calls
from enginecheck.engine.backends.cuda import launches, placement, products
from enginecheck.engine.backends.cuda.formats import BLOCKS
from tests.engine.backends.native import test_matrices, test_mixers, test_rows, test_sparse
from tests.engine.backends.native.bench import assert_close, feed, feed_together

LEFT_OUT = {
    "test_select_among_more_entries_than_it_scores_at_once",  # that many only in the native backend
    "test_sparse_attention_over_a_float16_cache",
    "test_ids_out_of_range_give_nan",  # of the native backend
    "test_products_of_mixed_formats_over_many_tokens",  # it expects NumPy's fallbacks
    "test_mxfp4_scales_down_to_subnormal",  # CuPy has the device flush subnormal numbers to zero
}
SLOW = (
    *("test_select_over_pages", "test_sparse_attention"),
    *("test_attention_as_the_cache_grows", "test_one_token_after_thousands", "test_the_cache_is_float16"),
    *("test_attention_split_along_the_positions[emulated-1000", "test_the_largest_integers", "test_product_for_each"),
    *("test_lookup_gives", "test_attention_shape", "test_delta_rule", "test_activation", "test_bank"),
)
for module in (test_matrices, test_mixers, test_rows, test_sparse):
    globals().update(
        {name: test for name, test in vars(module).items() if name[:5] == "test_" and name not in LEFT_OUT}
    )


@pytest.fixture
def way():
    """Like the NumPy backend, this one rounds no input, and sums in an order that depends on the step's size."""
    return "numpy"


@pytest.mark.parametrize(("format", "columns"), [("BF16", 2312), ("F16", 301), *((each, 2560) for each in BLOCKS)])
def test_rows_longer_than_a_block_of_threads(bench, monkeypatch, format, columns):
    monkeypatch.setattr(products, "WIDENED_BYTES", 4 * 4 * columns)
    monkeypatch.setattr(placement, "STAGE_BYTES", 1024)
    monkeypatch.setattr(placement, "BAND_VALUES", 2 * columns)
    matrix, values = bench.matrix(format, 9, columns)
    x, bias = bench.normal(24, columns), bench.normal(9)
    assert_close(test_matrices.multiplier(bench, matrix, bias, tokens=17)(x, [1, 6, 17]), x @ values.T + bias)


@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_more_products_than_one_launch_takes(bench, tokens):
    formats = ["Q8_0", "IQ3_S", "Q8_0", "BF16", "Q8_0", "Q8_0", "F32"]
    matrices = [bench.matrix(format, 5 + i, 256) for i, format in enumerate(formats)]
    x, *outs = bench.buffers(256, *range(5, 12))
    each = tuple(calls.Product(out, matrix) for out, (matrix, _) in zip(outs, matrices, strict=True))
    backend, rows = bench.build(calls.MatMul(x, each), tokens=tokens), bench.normal(tokens, 256)
    feed(backend, {x: rows}, outs[0], [tokens])
    for out, (_, values) in zip(outs, matrices, strict=True):
        assert_close(backend.array(out), rows @ values.T)
    assert backend.fallbacks == ("IQ3_S",)


@pytest.mark.parametrize(("routed", "inputs"), [(True, 1), (True, 2), (False, 1), (False, 4)])
def test_a_bank_sorted_by_matrix(bench, routed, inputs):
    bank, values = zip(*(bench.matrix(format, 7, 64) for format in ("Q4_0", "F32", "BF16", "Q4_0")), strict=True)
    picks = 2 if routed else 4
    (x, out), (ids,) = bench.buffers(inputs * 64, picks * 7), bench.buffers(picks, integer=True)
    chosen = bench.random.choice(4, (70, 2), p=[0.5, 0.4, 0, 0.1]) if routed else np.tile(np.arange(4), (70, 1))
    rows, bias = bench.normal(70, inputs * 64), bench.normal(4, 7)
    backend = bench.build(calls.BankMatMul(out, x, ids if routed else None, bank, bias), tokens=40)
    want = (np.stack(values)[chosen] @ rows.reshape(70, inputs, 64, 1))[..., 0] + bias[chosen]
    assert_close(feed(backend, {x: rows, ids: chosen}, out, [40, 30]), want)


@pytest.mark.parametrize("options", [{}, {"window": 75}, {"chunk": 140}, test_mixers.VARIANTS[-1]], ids="-".join)
@pytest.mark.parametrize("warps", [12, 1000])
def test_attention_split_along_the_positions(bench, monkeypatch, options, warps):
    monkeypatch.setattr(launches, "WARPS_A_PROCESSOR", warps)
    call = test_mixers.attend(bench, 6, 2, 36, 132, **options)
    inputs = test_mixers.random_inputs(bench, 162, call.q, call.k, call.v)
    got = feed(bench.build(call, tokens=128), inputs, call.out, [1, 126, 1, 1, 30, 2, 1])
    positions = [0, 1, 126, 127, 128, 159, 160, 161]
    assert_close(got[positions], test_mixers.attention(call, inputs, positions))


def test_heads_too_large_for_four_in_a_block(bench):
    call = test_mixers.attend(bench, 4, 1, 3000, 2000)
    inputs = test_mixers.random_inputs(bench, 3, call.q, call.k, call.v)
    assert_close(feed(bench.build(call), inputs, call.out, [2, 1]), test_mixers.attention(call, inputs))


def test_attention_without_a_mask(bench):
    call = replace(test_mixers.attend(bench, 3, 3, 8, 8), causal=False)
    images = [test_mixers.random_inputs(bench, length, call.q, call.k, call.v) for length in (133, 5)]
    results = feed_together(bench.build(call, tokens=138), images, call.out, [[133, 5]])
    for image, got in zip(images, results, strict=True):
        q, k, v = (image[each].reshape(-1, 3, 8).astype(np.float64) for each in (call.q, call.k, call.v))
        weights = np.exp(call.scale * np.einsum("phd,jhd->phj", q, k))
        assert_close(got, np.einsum("phj,jhd->phd", weights / weights.sum(-1, keepdims=True), v))


def test_routing_among_more_experts_than_threads(bench):
    (scores,), (out,) = bench.buffers(512), bench.buffers(10, integer=True)
    rows = bench.normal(2, 512)
    np.testing.assert_array_equal(bench.run(calls.Route(out, scores, None), {scores: rows}), np.argsort(-rows)[:, :10])
