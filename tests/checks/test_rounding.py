"""Rounding against a fine-tune, format by format. The ggml blocks were recorded from llama.cpp's quantiser."""

import numpy as np
import pytest

from enginecheck.compare.weights import distance, pieces
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.loader.formats.layout import BY_CHANNEL, Layout
from enginecheck.loader.formats.scaled import Scaled
from tests.support import FIXTURES

RECORDED = dict(np.load(FIXTURES / "rounding" / "ggml.npz"))
WEIGHT = RECORDED.pop("weight")
SCALAR = [name for name in RECORDED if not name.startswith(("IQ1", "IQ2", "IQ3"))]


def floats(values, format="F32"):
    values = np.ascontiguousarray(values, np.float32)
    bits = values.view("u4")
    bf16 = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("u2")
    return Blocks(format, {"F32": values, "F16": values.astype("f2"), "BF16": bf16}[format].view("u1"), values.shape[1])


def ggml(name):
    return Blocks(name.partition("+")[0], RECORDED[name], WEIGHT.shape[1])


def noise(share, like=WEIGHT):
    return np.random.default_rng(0).normal(0, share * like.std(), like.shape).astype("f4")


def differ(a, b):
    """Which must not depend on the order."""
    found = {
        bool(
            distance(zip(*(pieces(each, each.rows, each.columns) for each in pair), strict=True)).judged("", "").excess
        )
        for pair in ((a, b), (b, a))
    }
    assert len(found) == 1
    return found.pop()


@pytest.mark.parametrize("name", RECORDED)
def test_what_llama_cpp_wrote_is_rounding(name):
    assert not any(differ(floats(WEIGHT, format), ggml(name)) for format in ("F32", "BF16", "F16"))
    assert not any(differ(ggml(other), ggml(name)) for other in ("Q8_0", "Q4_K+imatrix", "Q6_K", "IQ3_S"))
    assert differ(floats(WEIGHT[::-1]), ggml(name))


@pytest.mark.parametrize("name", SCALAR)
def test_a_fine_tune_shows_under_rounding(name):
    # So few values show 1% only where there are 16 levels or more.
    coarse = name.startswith(("TQ", "Q2", "Q3"))
    assert differ(floats(WEIGHT + noise(0.1 if coarse else 0.01), "BF16"), ggml(name))


def test_a_small_change_to_one_row_or_to_the_scale():
    one_row = WEIGHT.copy()
    one_row[3] *= 1.02
    assert differ(floats(one_row), ggml("Q8_0"))
    assert differ(floats(WEIGHT * 1.01), ggml("Q8_0"))
    one_row[3] *= 1.45
    assert differ(floats(one_row), ggml("Q4_K"))


@pytest.mark.parametrize("a", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("b", ["F32", "F16", "BF16"])
def test_floats(a, b):
    master = (WEIGHT + noise(0.1)) * np.logspace(-7, 1, len(WEIGHT), dtype="f4")[:, None]
    assert not differ(floats(master, a), floats(master, b))
    assert differ(floats(WEIGHT, a), floats(WEIGHT + noise(0.001), b))


def scaled(format, values, scales, tile):
    parts = {"values": values, "scales": floats(scales)}
    return Scaled.of("w", Layout(format, tile), parts, (values.rows, values.columns))


@pytest.mark.parametrize("kind", ["F8_E4M3", "F8_E5M2"])
def test_fp8(kind):
    table = Blocks(kind, np.arange(0x7F if kind == "F8_E4M3" else 0x7C, dtype="u1")[None], 0).decode(slice(None))[0]
    scales = np.abs(WEIGHT).max(1, keepdims=True) / table[-1]
    codes = np.abs(np.abs(WEIGHT / scales)[..., None] - table).argmin(-1) | (WEIGHT < 0) << 7
    stored = scaled("FP8", Blocks(kind, codes.astype("u1"), WEIGHT.shape[1]), scales, BY_CHANNEL)
    assert (differ(floats(WEIGHT, "BF16"), stored), differ(floats(WEIGHT + noise(0.01)), stored)) == (False, True)


def integers(weight, compensated):
    """Eight bits in groups of 32: to the nearest, or by GPTQ (Frantar et al., 2022) for strongly correlated inputs."""
    rows, columns = weight.shape
    random = np.random.default_rng(1)
    inputs = random.normal(size=(columns // 2, columns))
    hessian = inputs.T @ inputs if compensated else np.eye(columns)
    upper = np.linalg.cholesky(np.linalg.inv(hessian + np.eye(columns) * 0.002 * hessian.diagonal().mean())).T
    scales = np.abs(weight).reshape(rows, -1, 32).max(-1) / 126
    rest, codes = weight.astype("f8"), np.zeros(weight.shape, "i1")
    for column in range(columns):
        scale = scales[:, column // 32]
        codes[:, column] = np.rint(rest[:, column] / scale).clip(-128, 127)
        error = (rest[:, column] - codes[:, column] * scale) / upper[column, column]
        rest[:, column:] -= np.outer(error, upper[column, column:])
    return scaled("PACKED_INT", Blocks("I8", codes.view("u1"), columns), scales, (1, 32))


def test_integers_with_and_without_gptq():
    weight = WEIGHT.reshape(128, 64)
    nearest, gptq = integers(weight, False), integers(weight, True)
    errors = [np.linalg.norm(each.decode(slice(None)) - weight) for each in (nearest, gptq)]
    assert errors[1] > 1.9 * errors[0]
    assert (differ(floats(weight), nearest), differ(floats(weight), gptq)) == (False, False)
    assert differ(floats(weight + noise(0.01, weight)), nearest)
