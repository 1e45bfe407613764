"""Lookup, MatMul and BankMatMul, against the gguf package's dequantisation."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize

from enginecheck.engine.calls import BankMatMul, Lookup, MatMul, Product
from enginecheck.loader.formats.blocks import Blocks
from tests.engine.backends.native.bench import assert_close, feed

FLOATS = ["F32", "F16", "BF16"]
SMALL_BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]
LARGE_BLOCKS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
COLUMNS = dict.fromkeys(FLOATS, 296) | dict.fromkeys(SMALL_BLOCKS, 352) | dict.fromkeys(LARGE_BLOCKS, 512)
COLUMNS |= {"NVFP4": 320}


def exact_in_bytes(bench, rows, columns):
    """Inputs that rounding to int8 in runs of 32 leaves as they are, so that a tight tolerance holds."""
    steps = bench.random.integers(-127, 128, (rows, columns // 32, 32))
    steps[..., 5] = bench.random.choice([-127, 127], steps.shape[:2])
    return (steps * bench.random.uniform(0.005, 0.02, (*steps.shape[:2], 1))).astype(np.float32).reshape(rows, -1)


def multiplier(bench, matrix, bias=None, **options):
    x, out = bench.buffers(matrix.columns, matrix.rows)
    backend = bench.build(MatMul(x, (Product(out, matrix, bias),)), **options)
    return lambda rows, counts: feed(backend, {x: rows}, out, counts)


@pytest.mark.parametrize("format", [*COLUMNS, "IQ1_S"])
def test_lookup_gives_the_stored_values_exactly(bench, format):
    table, values = bench.matrix(format, 19, COLUMNS.get(format, 256) + 3 * (format in FLOATS))
    (ids,), (out,) = bench.buffers(1, integer=True), bench.buffers(table.columns)
    chosen = np.array([[18], [0], [7], [7], [16]])
    np.testing.assert_array_equal(bench.run(Lookup(out, ids, table), {ids: chosen}), values[chosen[:, 0]])


def test_every_float16_is_read_exactly(bench):
    halves = np.arange(1 << 16, dtype=np.uint16).reshape(4, -1)
    (ids,), (out,) = bench.buffers(1, integer=True), bench.buffers(1 << 14)
    got = bench.run(Lookup(out, ids, Blocks("F16", halves.view(np.uint8), 1 << 14)), {ids: np.arange(4)[:, None]})
    np.testing.assert_array_equal(got, halves.view(np.float16))


def test_mxfp4_scales_down_to_subnormal(bench):
    raw = bench.random.integers(0, 256, (250, 17), np.uint8)
    raw[:, 0] = np.arange(250)
    (ids,), (out,) = bench.buffers(1, integer=True), bench.buffers(32)
    got = bench.run(Lookup(out, ids, Blocks("MXFP4", raw, 32)), {ids: np.arange(250)[:, None]})
    np.testing.assert_array_equal(got, dequantize(raw, GGMLQuantizationType.MXFP4))


def test_every_scale_of_nvfp4(bench):
    raw = bench.random.integers(0, 256, (64, 36), np.uint8)
    raw[:, :4] = np.arange(256).reshape(64, 4)
    (ids,), (out,) = bench.buffers(1, integer=True), bench.buffers(64)
    got = bench.run(Lookup(out, ids, Blocks("NVFP4", raw, 64)), {ids: np.arange(64)[:, None]})
    np.testing.assert_array_equal(got, dequantize(raw, GGMLQuantizationType.NVFP4))


@pytest.mark.parametrize("format", COLUMNS)
def test_product_for_each_size_of_tile(bench, way, format):
    matrix, values = bench.matrix(format, 37, COLUMNS[format])
    x = bench.normal(58, matrix.columns) if format in FLOATS else exact_in_bytes(bench, 58, matrix.columns)
    bias = bench.normal(37)
    multiply = multiplier(bench, matrix, bias, tokens=58)
    in_parts = multiply(x, [1, 2, 3, 4, 5, 6, 7, 9, 10, 11])
    assert_close(in_parts, x @ values.T + bias)
    if way != "numpy":
        np.testing.assert_array_equal(in_parts, multiply(x, [58]))


@pytest.mark.parametrize("format", FLOATS)
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (16, 3), (17, 259), (2, 8), (32, 3), (33, 259)])
def test_product_of_odd_shapes(bench, format, rows, columns):
    matrix, values = bench.matrix(format, rows, columns)
    x = bench.normal(4, columns)
    np.testing.assert_allclose(multiplier(bench, matrix)(x, [1, 3]), x @ values.T, atol=2e-6 * columns**0.5)


@pytest.mark.parametrize("format", [*SMALL_BLOCKS, *LARGE_BLOCKS])
def test_the_largest_integers_do_not_overflow(bench, format):
    size = bench.matrix(format, 1, 256)[0].raw.size
    raw = np.repeat(np.arange(256, dtype=np.uint8)[:, None], size, axis=1)
    # Q8_0's -128 and every format's highest value, beside scales that are finite.
    scales = {"Q2_K": [81, 83], "Q3_K": [109], "Q6_K": [209], "MXFP4": [0]}.get(format, [1, 3])
    raw.reshape(256 * (1 if format in LARGE_BLOCKS else 8), -1)[..., scales] = 0x78 if format == "MXFP4" else 0x3C
    values = dequantize(raw, GGMLQuantizationType[format]).astype(np.float64)
    x = np.repeat(np.float32([[1], [-1], [1], [-1], [2]]), 256, axis=1)
    assert_close(multiplier(bench, Blocks(format, raw, 256))(x, [1, 4]), x @ values.T)


def test_rounded_inputs_are_as_good_as_eight_bits_allow(bench):
    matrix, values = bench.matrix("Q8_0", 256, 256)
    x = bench.normal(8, 256)
    # A run's peak is about 2.3 deviations, and rounding errs by a step over sqrt(12): 0.0053 in all.
    assert_close(multiplier(bench, matrix)(x, [8]), x @ values.T, 0.007)


def test_zero_and_non_finite_inputs(bench):
    x = np.zeros((4, 64), np.float32)
    x[1, 40], x[2, 3], x[3, 9] = np.nan, np.inf, 1e-42
    for format in ("Q8_0", "Q4_0", "BF16"):
        got = multiplier(bench, bench.matrix(format, 16, 64)[0])(x, [4])
        assert (np.abs(got[[0, 3]]) < 1e-35).all()
        assert not np.isfinite(got[1:3]).any()


def test_products_of_mixed_formats_over_many_tokens(bench, way):
    formats = ["Q4_K", "IQ1_S", "BF16", "Q8_0"]
    matrices = [bench.matrix(format, 20 + i, 256) for i, format in enumerate(formats)]
    x, *outs = bench.buffers(256, 20, 21, 22, 23)
    products = tuple(Product(out, matrix) for out, (matrix, _) in zip(outs, matrices, strict=True))
    backend = bench.build(MatMul(x, products), tokens=257)
    rows = exact_in_bytes(bench, 257, 256)
    feed(backend, {x: rows}, outs[0], [257])
    for out, (_, values) in zip(outs, matrices, strict=True):
        assert_close(backend.array(out), rows @ values.T)
    assert backend.fallbacks == (() if way == "numpy" else ("IQ1_S",))


@pytest.mark.parametrize("formats", [["Q4_0", "F16", "Q6_K", "Q8_0", "MXFP4"], ["F32"] * 4 + ["IQ1_S"]])
@pytest.mark.parametrize(("routed", "shared_input"), [(True, True), (True, False), (False, False), (False, True)])
def test_bank(bench, formats, routed, shared_input):
    bank, values = zip(*(bench.matrix(format, 35, 512) for format in formats), strict=True)
    picks = 3 if routed else 5
    inputs = 1 if shared_input else picks
    (x, out), (ids,) = bench.buffers(inputs * 512, picks * 35), bench.buffers(picks, integer=True)
    chosen = bench.random.integers(0, 5, (10, picks)) if routed else np.tile(np.arange(5), (10, 1))
    rows, bias = exact_in_bytes(bench, 10, inputs * 512), bench.normal(5, 35)
    backend = bench.build(BankMatMul(out, x, ids if routed else None, bank, bias))
    want = (np.stack(values)[chosen] @ rows.reshape(10, inputs, 512, 1))[..., 0] + bias[chosen]
    assert_close(feed(backend, {x: rows, ids: chosen}, out, [1, 9]), want)


def test_ids_out_of_range_give_nan(bench, native):
    matrix, values = bench.matrix("F32", 4, 4)
    (x, out), (ids,) = bench.buffers(4, 4), bench.buffers(1, integer=True)
    inputs = {ids: np.array([[-1], [0], [4], [2**31 - 1]]), x: np.ones((4, 4))}
    for call, want in ((Lookup(out, ids, matrix), values[0]), (BankMatMul(out, x, ids, (matrix,)), values.sum(1))):
        got = bench.run(call, inputs)
        assert np.isnan(got[[0, 2, 3]]).all()
        assert_close(got[1:2], want[None])
