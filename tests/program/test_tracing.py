"""Tracing records ops and checks shapes; the interpreter gives what NumPy gives."""

import math

import numpy as np
import pytest

from enginecheck import Mask, Rope, ShapeError, TracedTensor, Tracer, interpret, trace

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 3, 4)).astype(np.float32), RNG.normal(size=(4, 5)).astype(np.float32)
G = RNG.normal(size=4).astype(np.float32)


def softmax(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


OPS = {
    "matmul": (lambda a, b, g: a.matmul(b), A @ B),
    "mm": (lambda a, b, g: b.t().mm(b), B.T @ B),
    "vector product": (lambda a, b, g: a @ g, A @ G),
    "gelu": (lambda a, b, g: a.gelu(), A * (1 + np.vectorize(math.erf)(A / 2**0.5)) / 2),
    "tanh gelu": (
        lambda a, b, g: a.gelu(approximate=True),
        A * (1 + np.tanh(0.7978845608 * (A + 0.044715 * A**3))) / 2,
    ),
    "silu": (lambda a, b, g: a.silu(), A / (1 + np.exp(-A))),
    "relu": (lambda a, b, g: a.relu(), A.clip(0)),
    "layer_norm": (
        lambda a, b, g: a.layer_norm(g, -g, 0.1),
        (A - A.mean(-1, keepdims=True)) / np.sqrt(A.var(-1, keepdims=True) + 0.1) * G - G,
    ),
    "softmax": (lambda a, b, g: a.softmax(1), softmax(A, 1)),
    "reshape": (lambda a, b, g: a.reshape((6, 4)), A.reshape(6, 4)),
    "reshape with -1": (lambda a, b, g: a.reshape(-1, 2), A.reshape(-1, 2)),
    "transpose": (lambda a, b, g: a.transpose([2, 0, 1]), A.transpose(2, 0, 1)),
    "permute": (lambda a, b, g: a.permute(1, -1, 0), A.transpose(1, 2, 0)),
    "t": (lambda a, b, g: a.t(), A.swapaxes(1, 2)),
    "narrow": (lambda a, b, g: a.narrow(-1, 1, 2), A[..., 1:3]),
    "unsqueeze": (lambda a, b, g: a.unsqueeze(-1).unsqueeze(0), A[None, ..., None]),
    "squeeze": (lambda a, b, g: a.narrow(1, 2, 1).squeeze(1), A[:, 2]),
    "tensors": (lambda a, b, g: (a + g) * a - a / g, (A + G) * A - A / G),
    "numbers": (lambda a, b, g: 2 / (3 - a * a * -1) + (1 + a - 4) / 5, 2 / (3 + A * A) + (A - 3) / 5),
    "numpy numbers": (lambda a, b, g: np.float32(2) * a / np.sqrt(4.0), A),
    "negation": (lambda a, b, g: -a, -A),
}


def leaves(t):
    return t.input("a", A.shape), t.weight("b", B.shape), t.weight("g", G.shape)


@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_what_numpy_does(name):
    program, want = OPS[name]
    graph = trace(lambda t: program(*leaves(t)))
    got = interpret(graph, {"a": A, "b": B, "g": G})
    assert (graph.output.shape, graph.output.rank, got.dtype) == (want.shape, want.ndim, np.float32)
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (lambda a, b, g: b @ a, ["matmul", "(4, 5)", "(2, 3, 4)"]),
        (lambda a, b, g: a + b, ["add", "(2, 3, 4)", "(4, 5)"]),
        (lambda a, b, g: a / b, ["div", "(2, 3, 4)", "(4, 5)"]),
        (lambda a, b, g: a.reshape(5, 5), ["reshape", "(2, 3, 4)", "(5, 5)"]),
        (lambda a, b, g: a.reshape(-1, 5), ["reshape", "(2, 3, 4)", "(-1, 5)"]),
        (lambda a, b, g: a.reshape(-4, -6), ["reshape", "(-4, -6)"]),
        (lambda a, b, g: a.squeeze(1), ["squeeze", "(2, 3, 4)", "axis 1"]),
        (lambda a, b, g: a.unsqueeze(5), ["unsqueeze", "axis 5"]),
        (lambda a, b, g: a.narrow(1, 2, 2), ["narrow", "(2, 3, 4)", "2:4"]),
        (lambda a, b, g: a.transpose((0, 0, 1)), ["transpose", "(0, 0, 1)"]),
        (lambda a, b, g: a.softmax(3), ["softmax", "axis 3"]),
        (lambda a, b, g: g.t(), ["t of (4,)"]),
        (lambda a, b, g: b.layer_norm(g, g), ["layer_norm", "(4, 5)", "(4,)"]),
        (lambda a, b, g: a.linear(b), ["linear", "(2, 3, 4)", "(4, 5)"]),
        (lambda a, b, g: a.rope(Rope(6)), ["rope", "(2, 3, 4)"]),
        (lambda a, b, g: a.attend(a.narrow(1, 0, 2), a.narrow(1, 0, 2)), ["attend", "(2, 3, 4)", "(2, 2, 4)"]),
    ],
)
def test_a_shape_error_names_the_op_and_the_shapes(program, words):
    with pytest.raises(ShapeError) as caught:
        trace(lambda t: program(*leaves(t)))
    assert [word for word in words if word not in str(caught.value)] == []


def test_nodes_are_interned_and_immutable():
    a, _, g = leaves(Tracer())
    assert a * g is g * a
    assert a - g is not g - a
    assert a * 0.1 is a * float(np.float32(0.1))
    with pytest.raises(AttributeError):
        a.shape = (1,)


def test_misuse_is_a_clear_error():
    a, _, _ = leaves(Tracer())
    with pytest.raises(TypeError, match="same trace"):
        a + leaves(Tracer())[0]
    with pytest.raises(TypeError, match="declare an array as a weight"):
        a + A
    with pytest.raises(TypeError, match="must return one tensor"):
        trace(lambda t: None)
    with pytest.raises(ShapeError, match="already"):
        a.tracer.weight("a", (3,))
    graph = trace(lambda t: leaves(t)[0].relu())
    with pytest.raises(ValueError, match="'a'"):
        interpret(graph, {})
    with pytest.raises(ShapeError, match=r"\(2, 3, 4\).*\(4, 5\)"):
        interpret(graph, {"a": B})


def test_a_named_length_is_bound_on_each_run():
    graph = trace(lambda t: t.input("x", ("tokens", 4)).reshape(-1, 2, 2).attend(*[t.input("k", ("tokens", 1, 2))] * 2))
    assert graph.output.shape == ("tokens", 2, 2)
    for length in (1, 5):
        assert interpret(graph, {"x": np.ones((length, 4)), "k": np.ones((length, 1, 2))}).shape == (length, 2, 2)
    with pytest.raises(ShapeError):
        interpret(graph, {"x": np.ones((2, 4)), "k": np.ones((3, 1, 2))})


def test_a_window_counts_the_query_itself():
    def program(t):
        x = t.input("x", (4, 1, 1))
        return (x * 0).attend(x, x, mask=Mask(window=2))

    got = interpret(trace(program), {"x": np.arange(4.0).reshape(4, 1, 1)})
    assert got.ravel().tolist() == [0, 0.5, 1.5, 2.5]


def test_a_deep_program_needs_no_recursion():
    def program(t):
        x = t.input("x", (1,))
        for _ in range(5000):
            x = x + 1
        return x

    graph = trace(program)
    assert isinstance(graph.output, TracedTensor)
    assert interpret(graph, {"x": [0]}) == 5000
    assert len(str(graph).splitlines()) == 5001
