"""Products with safetensors' quantisation schemes and in BF16, against what the schemes' makers decode."""

from dataclasses import replace

import numpy as np
import pytest

from enginecheck.engine.calls import BankMatMul, Lookup, MatMul, Product
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.coded import coded
from enginecheck.loader.formats.layout import BY_CHANNEL, BY_TENSOR, Layout, microscaled
from enginecheck.loader.formats.scaled import Scaled
from tests.engine.backends.native.bench import assert_close, feed
from tests.engine.backends.native.test_matrices import exact_in_bytes, multiplier

_BY_COLUMN = {"scale": "scales", "packed": True, "zeros": True}
LAYOUTS = {
    "fp8 by block": Layout("FP8", (16, 128)),
    "fp8 by tensor": Layout("FP8", BY_TENSOR),
    "mxfp8": microscaled("mxfp8"),
    "nvfp4": microscaled("nvfp4")._replace(overall="weight_scale_2"),
    "nvfp4, divided": microscaled("nvfp4")._replace(overall="weight_global_scale"),
    "mxfp4": microscaled("mxfp4"),
    "int8": Layout("PACKED_INT", BY_CHANNEL, zeros=True),
    "bnb int8": Layout("BNB_INT8", BY_CHANNEL),
    "nf4": Layout("BNB_4BIT", (1, 64), 4, blocks=(64, 0)),
    "awq": Layout("AWQ", (1, 32), 4, **_BY_COLUMN),
    "gptq, act-order": Layout("GPTQ", (1, 32), 4, reordered=True, **_BY_COLUMN),
    **{f"gptq {bits}": Layout("GPTQ", (1, 128), bits, **_BY_COLUMN) for bits in (3, 4, 8)},
    **{f"packed {bits}": Layout("PACKED_INT", (1, 32), bits, packed=True) for bits in (2, 4, 8)},
    **{f"mlx {bits}": Layout("MLX", (1, 32), bits) for bits in (4, 6)},
}
ROWS, COLUMNS = 96, 352  # which ends inside a square and inside a group


def random_matrix(bench, layout, rows=ROWS, columns=COLUMNS):
    """tests/loader/formats holds its `decode` to the makers' own code."""

    def raw(format, count, size, width=0):
        return Blocks(format, bench.random.integers(0, 256, (count, size), np.uint8), width or size)

    def floats(*shape, kind="f2"):
        values = bench.random.uniform(0.5, 1.5, shape).astype(kind)
        return Blocks({"f2": "F16", "f4": "F32"}[kind], values.view(np.uint8), shape[1])

    bands, groups = (-(-size // (tile or size)) for size, tile in zip((rows, columns), layout.tile, strict=True))
    parts = {"values": raw("U8", rows, columns * layout.bits // 8), "scales": floats(bands, groups)}
    if layout.format == "FP8":
        codes = parts["values"].raw
        parts["values"] = Blocks("F8_E4M3", np.where(codes & 127 == 127, 3, codes).astype(np.uint8), columns)
        parts["scales"] = floats(bands, groups, kind="f4")
    if layout.scale_bytes == 1:
        parts["scales"] = Blocks("U8", bench.random.integers(118, 126, (rows, groups), np.uint8), groups)
    if layout.format in ("GPTQ", "AWQ"):
        shape = (columns * layout.bits // 32, 4 * rows) if layout.format == "GPTQ" else (columns, rows // 2)
        parts = {"values": raw("I32", *shape), "scales": floats(groups, rows)}
        parts["zeros"] = raw("I32", groups, rows * layout.bits // 8)
    elif layout.bits == 8 and layout.format in ("PACKED_INT", "BNB_INT8") and not layout.packed:
        parts |= {"values": raw("I8", rows, columns), **({"zeros": raw("I8", rows, 1)} if layout.zeros else {})}
    if layout.reordered:
        order = bench.random.permutation(columns).astype("<i4") // layout.tile[1]
        parts["order"] = Blocks("I32", order.view(np.uint8)[None], columns)
    if layout.format == "MLX":
        parts["biases"] = floats(rows, groups)
    if layout.overall:
        parts["overall"] = floats(1, 1, kind="f4")
    if layout.format == "BNB_4BIT":
        parts |= {"absmax": floats(1, rows * columns // 64, kind="f4"), "codebook": floats(1, 16, kind="f4")}
    make = coded if layout.floats or layout.format in ("MLX", "BNB_4BIT", "BNB_INT8") else Scaled.of
    return make("weight", layout, parts, (rows, columns))


def values_of(matrix):
    return matrix.decode(slice(None)).astype(np.float64)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_product_keeps_float32s_precision_in_any_step(bench, native, name):
    matrix = random_matrix(bench, LAYOUTS[name]).narrow(3, 90)
    x, bias = bench.normal(24, COLUMNS) * np.exp(2 * bench.normal(COLUMNS)), bench.normal(90)
    multiply = multiplier(bench, matrix, bias, tokens=24)
    in_parts = multiply(x, [1, 1, 2, 3, 4, 13])
    assert bench.backends[-1].fallbacks == ()
    assert_close(in_parts, x @ values_of(matrix).T + bias)
    np.testing.assert_array_equal(in_parts, multiply(x, [24]))


@pytest.mark.parametrize("name", ["mlx 4", "mlx 6", "nvfp4", "gptq, act-order", "fp8 by block", "nf4", "int8"])
def test_lookup(bench, native, name):
    table = random_matrix(bench, LAYOUTS[name])
    (ids,), (out,) = bench.buffers(1, integer=True), bench.buffers(COLUMNS)
    chosen = np.array([[95], [0], [31], [40]])
    assert_close(bench.run(Lookup(out, ids, table), {ids: chosen}), values_of(table)[chosen[:, 0]], 2e-7)


def test_products_and_experts_that_take_their_input_in_different_forms(bench, native):
    names = ["gptq, act-order", "packed 4", "gptq, act-order", "mxfp8", "mlx 4", "packed 8"]
    bank = tuple(random_matrix(bench, LAYOUTS[name], 32, 128) for name in names)
    (x, out, *outs), (ids,) = bench.buffers(128, 64, *[32] * 6), bench.buffers(2, integer=True)
    calls = MatMul(x, tuple(map(Product, outs, bank))), BankMatMul(out, x, ids, bank)
    backend, rows, chosen = (
        bench.build(*calls, tokens=150),
        bench.normal(150, 128),
        bench.random.integers(0, 6, (150, 2)),
    )
    want = np.stack([rows @ values_of(matrix).T for matrix in bank], 1)
    assert_close(feed(backend, {x: rows, ids: chosen}, out, [150]), np.take_along_axis(want, chosen[..., None], 1))
    assert_close(np.hstack([backend.array(each) for each in outs]), want)


def test_what_has_no_kernel_goes_through_numpy(bench, native):
    uneven = random_matrix(bench, LAYOUTS["gptq, act-order"], 32, 64)
    huge = random_matrix(bench, LAYOUTS["fp8 by tensor"], 32, 64)
    for matrix in (
        replace(uneven, order=(np.arange(64) < 5).astype(np.intp)),
        replace(huge, parts={**huge.parts, "scales": Blocks("F32", np.float32([[300]]).view(np.uint8), 1)}),
        random_matrix(bench, Layout("PACKED_INT", (1, 16), 4, packed=True), 32, 64),
    ):
        x = bench.normal(2, 64)
        assert_close(multiplier(bench, matrix)(x, [2]), x @ values_of(matrix).T)
        assert bench.backends[-1].fallbacks == (matrix.format,)


@pytest.mark.parametrize("name", ["awq", "nvfp4", "packed 8"])
def test_fast_precision_rounds_an_input_to_bytes_once(bench, native, name):
    matrix, noise = random_matrix(bench, LAYOUTS[name]), bench.normal(8, COLUMNS)
    multiply, x = multiplier(bench, matrix, precision="fast"), exact_in_bytes(bench, 8, COLUMNS)
    assert_close(multiply(x, [1, 7]), x @ values_of(matrix).T)
    want = noise @ values_of(matrix).T
    assert 1e-3 < np.linalg.norm(multiply(noise, [8]) - want) / np.linalg.norm(want) < 0.01


def test_fast_precision_rounds_a_codebook_to_bytes(bench, native):
    matrix, levels = random_matrix(bench, LAYOUTS["nf4"]), np.sinh(np.linspace(-2, 1.9, 16, dtype=np.float32))
    given, rounded = (
        replace(matrix, parts={**matrix.parts, "codebook": Blocks("F32", each.view(np.uint8)[None], 16)})
        for each in (levels / -levels[0], np.rint(levels / -levels[0] * 127) / 127)
    )
    multiply, x = multiplier(bench, given, precision="fast"), exact_in_bytes(bench, 8, COLUMNS)
    assert_close(multiply(x, [1, 7]), x @ values_of(rounded).T)
    np.testing.assert_array_equal(multiply(x, [1] * 8), multiply(x, [8]))


def test_nvfp4_whose_scales_are_all_the_same(bench, native):
    matrix, x = random_matrix(bench, LAYOUTS["nvfp4"]), bench.normal(3, COLUMNS)
    matrix.parts["scales"].raw[:] = 60
    assert_close(multiplier(bench, matrix)(x, [1, 2]), x @ values_of(matrix).T)


@pytest.mark.parametrize("columns", [1, 259, 296, 512])
def test_fast_precision_rounds_an_input_to_bf16_where_there_is_an_instruction(bench, native, way, columns):
    matrix, values = bench.matrix("BF16", 70, columns)
    x = bench.normal(30, columns)
    bits = x.view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
    multiply = multiplier(bench, matrix, tokens=30, precision="fast")
    in_parts = multiply(x, [1, 2, 3, 11, 13])
    assert_close(in_parts, (nearest if way == native.bf16_set else x) @ values.T)
    np.testing.assert_array_equal(in_parts, multiply(x, [30]))
    x[0, 0] = np.nan
    assert np.isnan(multiply(x, [1])).all()
