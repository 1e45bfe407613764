"""The canonical form is the same function, and is simpler."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginecheck import Mask, Rope, Temperature, interpret, trace
from enginecheck.program.canonical import canonical
from tests.program.programs import random_values


def ops(graph):
    return [node.op for node in graph if not node.constant and node.op != "input"]


def same_function(graph, simpler, **options):
    values = random_values(graph, **options)
    np.testing.assert_allclose(interpret(simpler, values), interpret(graph, values), rtol=1e-3, atol=1e-4)


def spelled_attention(x, heads, scale_first):
    q, k, v = ((x @ x.tracer.weight(name, (8, 8))).reshape(*x.shape[:-1], heads, -1) for name in "qkv")
    swap = (*range(x.rank - 2), -2, -3, -1)
    q, k, v = (each.transpose(swap) for each in (q, k, v))
    scores = (q * 0.3) @ k.t() if scale_first else q @ k.t() / 2
    return (scores.softmax(-1) @ v).transpose(swap).reshape(x.shape)


ATTENTION = ["linear", "reshape"] * 3 + ["attend", "reshape"]
PATTERNS = {
    "projection": (lambda x, t: x @ t.weight("w", (3, 8)).t(), ["linear"]),
    "bias": (lambda x, t: t.weight("b", (3,)) + x @ t.weight("w", (8, 3)), ["linear"]),
    "fused": (lambda x, t: (x @ t.weight("w", (8, 6)) + t.weight("b", (6,))).narrow(-1, 2, 3), ["linear"]),
    "idle": (lambda x, t: ((x * 1 + 0).reshape(-1).reshape(x.shape).t().t() * 4 / 4).relu(), ["relu"]),
    "silu": (lambda x, t: x.sigmoid() * x, ["silu"]),
    "squared relu": (lambda x, t: x.relu() * x.relu(), ["relu2"]),
    "soft cap": (lambda x, t: (x / 3).tanh() * 3, ["softcap"]),
    "no soft cap": (lambda x, t: (x / 3).tanh() * 2, ["scale", "tanh", "scale"]),
    "gain": (lambda x, t: x.rms_norm(None) * t.weight("g", (8,)), ["rms_norm"]),
    "gain after bias": (
        lambda x, t: x.layer_norm(None, t.weight("b", (8,))) * t.weight("g", (8,)),
        ["layer_norm", "mul"],
    ),
    "attention": (lambda x, t: spelled_attention(x, 2, False), ATTENTION),
    "scaled queries": (lambda x, t: spelled_attention(x, 4, True), ATTENTION),
    "scaled before the split": (
        lambda x, t: (x * 0.3).split_heads(2).attend(x.split_heads(2), x.split_heads(2)),
        ["reshape", "attend"],
    ),
    "one head": (lambda x, t: (x @ x.t()).softmax(-1) @ x, ["reshape", "attend", "reshape"]),
    "idle axes": (
        lambda x, t: ((h := x.reshape(1, 1, 1, *x.shape).relu().reshape(x.shape)) @ h.t()).softmax(-1) @ h,
        ["reshape", "relu", "reshape", "attend", "reshape"],
    ),
    "softmax over queries": (lambda x, t: (x @ x.t()).softmax(-2) @ x, ["transpose", "matmul", "softmax", "matmul"]),
}


@pytest.mark.parametrize("shape", [(5, 8), (2, 5, 8)])
@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_raised(name, shape):
    program, want = PATTERNS[name]
    graph = trace(lambda t: program(t.input("x", shape), t))
    simpler = canonical(graph)
    assert ops(simpler) == want
    same_function(graph, simpler)
    assert canonical(simpler) is simpler


@pytest.mark.parametrize(("context", "kept"), [(6, False), (7, True), (None, True)])
def test_what_the_context_never_reaches_is_dropped(context, kept):
    def program(t):
        x = t.input("x", ("tokens", 2, 4))
        q = x.rope(Rope(4, scaling="dynamic", factor=2.0, original=6)).temperature(Temperature(0.5, 6))
        return q.attend(x, x, mask=Mask(window=6, chunk=6))

    graph = trace(program)
    simpler = canonical(graph, context)
    assert (simpler.output is graph.output) == kept
    if not kept:
        assert ops(simpler) == ["rope", "attend"]
        assert (simpler.nodes[1].attrs["rope"], simpler.output.attrs["mask"]) == (Rope(4), Mask())
    same_function(graph, simpler, tokens=context or 9)


MOVES = [
    lambda x, y, t: x @ t.weight("w", (4, 4)),
    lambda x, y, t: x + t.weight("b", (4,)),
    lambda x, y, t: x * t.weight("b", (4,)),
    lambda x, y, t: x * y,
    lambda x, y, t: x + y,
    lambda x, y, t: x @ y,
    lambda x, y, t: x.t(),
    lambda x, y, t: x * 2,
    lambda x, y, t: x / 2,
    lambda x, y, t: x.tanh(),
    lambda x, y, t: x.sigmoid(),
    lambda x, y, t: x.relu(),
    lambda x, y, t: x.softmax(-1),
    lambda x, y, t: x.softplus().clamp(0),
    lambda x, y, t: x.rms_norm(None, 0.1),
    lambda x, y, t: x.layer_norm(None, None, 0.1),
    lambda x, y, t: x.reshape(2, 8).reshape(4, 4),
    lambda x, y, t: (x @ t.weight("wide", (4, 8))).narrow(1, 1, 2, groups=2),
    lambda x, y, t: (
        (x @ t.weight("wide", (4, 8))).reshape(4, 2, 2, 2).permute(2, 3, 0, 1).narrow(0, 1, 1).squeeze(0).reshape(4, 4)
    ),
    lambda x, y, t: x.reshape(1, 4, 1, 4).permute(2, 3, 0, 1).reshape(4, 1, 4).reshape(4, 4),
    lambda x, y, t: (x @ y.t() * 0.5).softmax(-1) @ y,
]


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 2)), min_size=1, max_size=7))
def test_any_program_keeps_its_function(moves):
    def program(t):
        made = [t.input("x", (4, 4))]
        for move, back in moves:
            made.append(move(made[-1], made[max(-1 - back, -len(made))], t))
        return made[-1]

    graph = trace(program)
    values = {name: value.astype(np.float64) for name, value in random_values(graph).items()}
    np.testing.assert_allclose(interpret(canonical(graph), values), interpret(graph, values), rtol=1e-6, atol=1e-9)
