"""The kernels that work on each row alone."""

from collections.abc import Callable

import numpy as np

from enginecheck.engine.backends.numpy.step import NumpyStep
from enginecheck.engine.calls import (
    Activate,
    Activation,
    Affine,
    Combine,
    Floats,
    Gather,
    KeepRows,
    Mix,
    Normalize,
    Pick,
    Rotate,
    RoundInt8,
    Route,
    Softmax,
    SparseMix,
    Xielu,
)

# NumPy has no erf. This is the classic Chebyshev fit erfc(z) = t exp(P(t) - z²) with t = 1 / (1 + z / 2), whose
# relative error is under 1.2e-7 for every z >= 0.
ERFC_FIT = (
    *(0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807),
    *(-0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223),
)


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(-x))
    return result


def gelu(x: Floats) -> Floats:
    z = np.abs(x, dtype=np.float64) * 0.5**0.5
    t = 1 / (1 + z / 2)
    tail = t * np.exp(np.polyval(ERFC_FIT, t) - z * z) / 2
    below: Floats = np.where(x < 0, tail, 1 - tail).astype(np.float32)
    return x * below


FUNCTIONS: dict[Activation, Callable[[Floats, float, float], Floats]] = {
    "silu": lambda x, a, b: x * sigmoid(x),
    "gelu": lambda x, a, b: gelu(x),
    "gelu_tanh": lambda x, a, b: x * sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)),
    "relu": lambda x, a, b: np.maximum(x, 0),
    "relu2": lambda x, a, b: np.square(np.maximum(x, 0)),
    "sigmoid": lambda x, a, b: sigmoid(x),
    "softplus": lambda x, a, b: np.logaddexp(x, 0),
    "sqrt_softplus": lambda x, a, b: np.where(x < -20, np.exp(x / 2), np.sqrt(np.logaddexp(x, 0))),
    "tanh": lambda x, a, b: np.tanh(x),
    "softcap": lambda x, a, b: a * np.tanh(x / a),
    "swish": lambda x, a, b: x * sigmoid(a * x),
    "clamp": lambda x, a, b: np.clip(x, a, b),
}


def scale_and_shift(out: Floats, scale: Floats | None, shift: Floats | None) -> None:
    if scale is not None:
        out *= scale
    if shift is not None:
        out += shift


def normalize(call: Normalize, step: NumpyStep) -> None:
    runs = call.x.width // call.size
    x = step.split(call.x, runs)
    if call.centered:
        x = x - x.mean(-1, keepdims=True)
    step.split(call.out, runs)[:] = x / np.sqrt(np.square(x).mean(-1, keepdims=True) + call.eps)
    scale_and_shift(step[call.out], call.gain, call.bias)


def activate(call: Activate, step: NumpyStep) -> None:
    out = step[call.out]
    out[:] = FUNCTIONS[call.function](step[call.x], call.a, call.b)
    if call.times is not None:
        out *= step[call.times]


def xielu(call: Xielu, step: NumpyStep) -> None:
    x = step[call.x]
    below = call.negative * (np.expm1(np.minimum(x, call.eps)) - x)
    step[call.out][:] = call.beta * x + np.where(x > 0, call.positive * x * x, below)


def round_int8(call: RoundInt8, step: NumpyStep) -> None:
    x = step[call.x]
    scale = 127 / np.maximum(np.abs(x).max(-1, keepdims=True), 1e-5)
    step[call.out][:] = np.rint(x * scale) / scale


def combine(call: Combine, step: NumpyStep) -> None:
    op = np.add if call.op == "add" else np.multiply
    parts = call.y.width
    op(step.split(call.x, parts), step.split(call.y, parts), out=step.split(call.out, parts))


def affine(call: Affine, step: NumpyStep) -> None:
    step[call.out][:] = step[call.x]
    scale_and_shift(step[call.out], call.scale, call.shift)


def gather(call: Gather, step: NumpyStep) -> None:
    step[call.out][:] = np.concatenate([step[source] for source in call.sources], axis=1)[:, call.index]


def rotate(call: Rotate, step: NumpyStep) -> None:
    heads, n = call.x.width // call.size, call.table.width // 2
    x, out = step.split(call.x, heads), step.split(call.out, heads)
    cos, sin = step[call.table][:, None, :n], step[call.table][:, None, n:]
    a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if call.adjacent else (slice(0, n), slice(n, 2 * n))
    out[..., a] = x[..., a] * cos - x[..., b] * sin
    out[..., b] = x[..., b] * cos + x[..., a] * sin
    out[..., 2 * n :] = x[..., 2 * n :]


def softmax(call: Softmax, step: NumpyStep) -> None:
    x = step[call.x]
    weights = np.exp(x - x.max(-1, keepdims=True))
    step[call.out][:] = weights / weights.sum(-1, keepdims=True)


def route(call: Route, step: NumpyStep) -> None:
    scores = step[call.scores] if call.bias is None else step[call.scores] + call.bias
    costs = np.where(np.isnan(scores), np.inf, -scores)  # sorting is ascending, and NaN ranks lowest
    barred = np.zeros(costs.shape, bool)
    if call.groups > 1:
        ratings = np.sort(costs.reshape(step.rows, call.groups, -1))[..., : call.group_top].sum(-1)
        ranks = ratings.argsort(kind="stable").argsort()
        barred = np.repeat(ranks >= call.keep, call.scores.width // call.groups, axis=1)
    step[call.out][:] = np.lexsort((costs, barred))[:, : call.out.width]


def pick(call: Pick, step: NumpyStep) -> None:
    picked = np.take_along_axis(step[call.x], step[call.ids], axis=1)
    step[call.out][:] = picked / (picked.sum(-1, keepdims=True) + call.eps) if call.normalize else picked


def sparse_mix(call: SparseMix, step: NumpyStep) -> None:
    x, ids = step[call.x], step[call.ids]
    for j in range(call.out.width):
        peak = np.take_along_axis(x, ids[:, j, None], axis=1)
        terms = np.where((peak - x) / np.maximum(np.abs(x), peak) > call.reach, 0, np.exp(x - peak))
        np.put_along_axis(terms, ids[:, :j], 0, axis=1)
        step[call.out][:, j] = 1 / terms.sum(-1)


def mix(call: Mix, step: NumpyStep) -> None:
    x = step.split(call.x, call.x.width // call.out.width)
    step[call.out][:] = (x if call.weights is None else x * step[call.weights][:, :, None]).sum(1)


def keep_rows(call: KeepRows, step: NumpyStep) -> None:
    kept = step[call.x]
    if step.keep != "all":
        kept = kept[[rows.stop - 1 for _, _, rows in step.sessions() if step.keep == "last"]]
    step.rows = len(kept)
    step[call.out][:] = kept
