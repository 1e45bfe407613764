"""The ways in which people write one block all lower to its unit, and keep their function."""

import numpy as np
import pytest

from enginecheck import Refused, ViTBlock, interpret, lower, trace
from enginecheck.lowering.units.ffn import FeedForward
from tests.program.programs import random_values

TOKENS, HEADS, SIZE, WIDTH = 5, 4, 2, 8


def vit(t, batch=2, flat="", bias=(), merged=False, mixed=False):
    x = t.input("x", (batch * TOKENS, WIDTH) if flat == "stream" else (batch, TOKENS, WIDTH))

    def linear(h, name, width):
        rows = h.reshape(-1, h.size()) if flat == "products" else h
        y = rows @ t.weight(name, (h.size(), width)) + t.weight(f"{name}_b", (*bias, width))
        return y.reshape(*h.shape[:-1], width)

    def norm(h, name):
        return h.layer_norm(t.weight(name, (WIDTH,)), t.weight(f"{name}_b", (WIDTH,)))

    qkv = linear(norm(x, "norm1"), "qkv", 3 * WIDTH).reshape(batch, TOKENS, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)
    lead = (batch * HEADS,) if merged else (batch, HEADS)
    q, k, v = (qkv.narrow(0, part, 1).reshape(*lead, TOKENS, SIZE) for part in range(3))
    y = ((q @ k.t() / SIZE**0.5).softmax(-1) @ v).reshape(batch, HEADS, TOKENS, SIZE)
    x = x + linear(y.permute((2, 0, 1, 3) if mixed else (0, 2, 1, 3)).reshape(x.shape), "proj", WIDTH)
    return x + linear(linear(norm(x, "norm2"), "fc1", 12).gelu(), "fc2", WIDTH)


def swiglu(t, flat=False, spelled=False):
    x = t.input("x", (2, TOKENS, WIDTH))
    h = x.rms_norm(None) * t.weight("gain", (1, WIDTH))
    h = h.reshape(-1, WIDTH) if flat else h
    gate, up = h @ t.weight("gate", (WIDTH, 12)), h @ t.weight("up", (WIDTH, 12))
    y = up * gate * gate.sigmoid() if spelled else gate.silu() * up
    return x + (y @ t.weight("down", (12, WIDTH))).reshape(x.shape)


def lowers_to(graph, unit):
    plan, values = lower(graph), random_values(graph)
    assert [type(each) for each in plan.units] == [unit]
    np.testing.assert_allclose(interpret(plan.graph, values), interpret(graph, values), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("flat", ["", "products", "stream"])
@pytest.mark.parametrize("merged", [False, True])
def test_a_vit_block(batch, flat, merged):
    lowers_to(trace(lambda t: vit(t, batch, flat, (1,) * merged, merged)), ViTBlock)


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("spelled", [False, True])
def test_a_swiglu_block(flat, spelled):
    lowers_to(trace(lambda t: swiglu(t, flat, spelled)), FeedForward)


@pytest.mark.parametrize(
    "options",
    [{"mixed": True}, {"mixed": True, "flat": "stream"}, {"bias": (TOKENS,)}, {"bias": (10,), "flat": "products"}],
    ids=["mixed images", "mixed flat images", "a bias for each token", "a bias for each row"],
)
def test_what_only_looks_like_a_vit_block_is_refused(options):
    with pytest.raises(Refused):
        lower(trace(lambda t: vit(t, **options)))
