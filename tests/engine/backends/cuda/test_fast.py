"""Fast precision: tensor cores for many tokens, and a cache of float16."""

import numpy as np
import pytest

import enginecheck
from enginecheck.engine import calls
from tests.engine.backends.native import test_mixers
from tests.engine.backends.native.bench import assert_close, feed
from tests.engine.backends.native.test_matrices import multiplier
from tests.support import fixture, recorded, relative_error

SLOW = ("test_a_model",)


def in_bf16(x):
    bits = x.view(np.uint32)
    return (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)


@pytest.mark.parametrize("columns", [3, 259, 296])
def test_the_input_to_bf16_is_rounded_to_it(bench, columns):
    (matrix, values), x, bias = bench.matrix("BF16", 5, columns), bench.normal(40, columns), bench.normal(5)
    multiply = multiplier(bench, matrix, bias, tokens=40, precision="fast")
    assert_close(multiply(x, [40]), in_bf16(x) @ values.T + bias)
    assert_close(multiply(x[:3], [1, 2]), x[:3] @ values.T + bias)
    x[0, 0] = np.nan
    assert np.isnan(multiply(x, [40])).any(1).tolist() == [True] + [False] * 39


def test_experts_in_bf16(bench):
    bank, values = zip(*(bench.matrix("BF16", 3, 64) for _ in range(2)), strict=True)
    (x, out), (ids,) = bench.buffers(64, 6), bench.buffers(2, integer=True)
    rows, chosen = bench.normal(20, 64), np.ones((20, 2), int)
    backend = bench.build(calls.BankMatMul(out, x, ids, bank), tokens=20, precision="fast")
    assert_close(feed(backend, {x: rows, ids: chosen}, out, [20]), np.tile(in_bf16(rows) @ values[1].T, 2))


@pytest.mark.parametrize(("format", "most"), [("F32", 2e-6), ("F16", 6e-4), ("Q8_0", 6e-4)])
def test_other_formats_keep_the_digits_of_float16(bench, format, most):
    (matrix, values), x = bench.matrix(format, 9, 256), bench.normal(20, 256)
    assert relative_error(multiplier(bench, matrix, tokens=20, precision="fast")(x, [20]), x @ values.T) < most


@pytest.mark.parametrize("options", [{}, {"window": 75}], ids="-".join)
def test_the_cache_is_float16(bench, options):
    call = test_mixers.attend(bench, 4, 2, 34, 6, **options)
    inputs = test_mixers.random_inputs(bench, 131, call.q, call.k, call.v)
    fast, exact = (bench.build(call, tokens=128, precision=each) for each in ("fast", "exact"))
    rounded = inputs | {each: inputs[each].astype("f2").astype("f4") for each in (call.k, call.v)}
    positions = [0, 1, 127, 128, 130]
    got = feed(fast, inputs, call.out, [1, 127, 2, 1])[positions]
    assert_close(got, test_mixers.attention(call, rounded, positions))
    assert 2 * fast.memory_bytes(128) == exact.memory_bytes(128)


@pytest.mark.parametrize(("major", "used"), [(7, "sgemm"), (8, "BF16")])
def test_an_older_device_multiplies_in_float32(gpu, monkeypatch, major, used):
    monkeypatch.setattr(gpu, "major", major)
    monkeypatch.setattr("enginecheck.engine.backends.cuda.selftest._fault", lambda *_: None)
    monkeypatch.setattr("enginecheck.engine.backends.cuda.selftest._passed", set())
    with enginecheck.load(fixture("llama"), "cuda", precision="fast") as engine:
        engine.logits(recorded("llama").ids)
        assert engine.detail.endswith("on tensor cores") == (major == 8)
    assert [name for name in ("sgemm", "BF16", "TF32") if gpu.counts[name]] == [used]


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3", "qwen3_next", "deepseek_v32"])
def test_a_model(anywhere, name):
    want = recorded(name)
    with enginecheck.load(fixture(name), "cuda", precision="fast") as engine:
        errors = np.linalg.norm(engine.logits(want.ids) - want.logits, axis=1) / np.linalg.norm(want.logits, axis=1)
    assert 1e-4 < np.median(errors) < 3e-2  # the median, since rounding can change a token's experts
