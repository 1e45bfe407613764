"""Each op's gradient, as a table of rules.

An op has one rule for each input, so that what is not trained costs nothing, or one rule that gives them all. A rule
takes the output's gradient, the output, and then the op's own inputs and attributes. What it returns may still be
broadcast: `gradients` sums it down to the input's shape.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from enginecheck.program.attributes import Rope
from enginecheck.program.gradients_attention import attend_gradients
from enginecheck.program.positional import frequencies, rotations
from enginecheck.program.reference import OPS, Array
from enginecheck.program.tensor import TracedTensor

Rule = Callable[..., Any]

_GELU = math.sqrt(2 / math.pi)


def sigmoid(x: Array) -> Any:
    """1 / (1 + exp(-x)). The reference's form never overflows, and takes eight times as long."""
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _silu_slope(x: Array) -> Any:
    gate = sigmoid(x)
    return gate * (1 + x * (1 - gate))


def _gelu(grad: Array, out: Array, x: Array) -> Any:
    below = np.divide(out, x, out=np.full_like(out, 0.5), where=abs(x) > 1e-20)
    return grad * (below + x * np.exp(x * x / -2) * (_GELU / 2))


def _gelu_tanh(grad: Array, out: Array, x: Array) -> Any:
    gate = sigmoid(2 * _GELU * (x + 0.044715 * x * x * x))
    return grad * gate * (1 + x * (1 - gate) * (2 * _GELU) * (1 + 3 * 0.044715 * x * x))


def _as_matrices(grad: Array, a: Array, b: Array) -> tuple[Array, Array, Array]:
    """A product's vectors as a row and a column."""
    if b.ndim == 1:
        grad, b = grad[..., None], b[:, None]
    return (grad[..., None, :], a[None], b) if a.ndim == 1 else (grad, a, b)


def _matmul_left(grad: Array, out: Array, a: Array, b: Array) -> Any:
    grad, _, right = _as_matrices(grad, a, b)
    return grad @ right.swapaxes(-1, -2)


def _matmul_right(grad: Array, out: Array, a: Array, b: Array) -> Any:
    grad, left, _ = _as_matrices(grad, a, b)
    product = left.swapaxes(-1, -2) @ grad
    return product[..., 0] if b.ndim == 1 else product


def _gathered(op: str) -> Rule:
    """The rule of an op that takes entries of an axis, each at most once."""

    def rule(grad: Array, out: Array, x: Array, axis: int, **attrs: int) -> Array:
        spread = np.zeros(x.shape, grad.dtype)
        spread.swapaxes(0, axis)[OPS[op](np.arange(x.shape[axis]), axis=0, **attrs)] = grad.swapaxes(0, axis)
        return spread

    return rule


def _rms_norm(grad: Array, out: Array, x: Array, gamma: Array | None, eps: float) -> Any:
    grad = grad if gamma is None else grad * gamma
    power = (x * x).mean(-1, keepdims=True) + eps
    return (grad - x * ((grad * x).mean(-1, keepdims=True) / power)) / np.sqrt(power)


def _layer_norm(grad: Array, out: Array, x: Array, gamma: Array | None, beta: Array | None, eps: float) -> Any:
    centred = _rms_norm(grad, out, x - x.mean(-1, keepdims=True), gamma, eps)
    return centred - centred.mean(-1, keepdims=True)


def _embed(grad: Array, out: Array, ids: Array, table: Array) -> Array:
    rows = np.zeros(table.shape, grad.dtype)
    np.add.at(rows, ids, grad)
    return rows


def _linear_input(grad: Array, out: Array, x: Array, weight: Array, bias: Array | None, scale: Array | None) -> Any:
    return (grad if scale is None else grad * scale) @ weight


def _linear_weight(grad: Array, out: Array, x: Array, weight: Array, bias: Array | None, scale: Array | None) -> Any:
    return (grad if scale is None else grad * scale).reshape(-1, len(weight)).T @ x.reshape(-1, x.shape[-1])


def _pairs(rope: Rope) -> tuple[slice, slice]:
    half = rope.dims // 2
    return (slice(0, rope.dims, 2), slice(1, rope.dims, 2)) if rope.adjacent else (slice(half), slice(half, rope.dims))


def _rope(grad: Array, out: Array, x: Array, divisors: Array | None, rope: Rope) -> Array:
    length, (first, second) = x.shape[-3], _pairs(rope)
    table = rotations(frequencies(rope, divisors, length), rope.magnitude, np.arange(length))[:, None]
    cos, sin = np.split(table, 2, -1)
    back = grad.copy()
    back[..., first] = grad[..., first] * cos + grad[..., second] * sin
    back[..., second] = grad[..., second] * cos - grad[..., first] * sin
    return back


def _rope_divisors(grad: Array, out: Array, x: Array, divisors: Array, rope: Rope) -> Any:
    length, (first, second) = x.shape[-3], _pairs(rope)
    to_angles = grad[..., second] * out[..., first] - grad[..., first] * out[..., second]
    angles = np.arange(length, dtype=grad.dtype)[:, None, None] * frequencies(rope, divisors, length)
    return to_angles * angles / -divisors


def _same(grad: Array, *_: Any, **__: Any) -> Array:
    return grad


GRADIENTS: dict[str, tuple[Rule | None, ...] | Rule] = {
    "add": (_same, _same),
    "sub": (_same, lambda g, y, a, b: -g),
    "mul": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "div": (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b),
    "neg": (lambda g, y, x: -g,),
    "exp": (lambda g, y, x: g * y,),
    "matmul": (_matmul_left, _matmul_right),
    "scale": (lambda g, y, x, factor: g * factor,),
    "shift": (_same,),
    "silu": (lambda g, y, x: g * _silu_slope(x),),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh,),
    "quick_gelu": (lambda g, y, x: g * _silu_slope(1.702 * x),),
    "relu": (lambda g, y, x: g * (x > 0),),
    "relu2": (lambda g, y, x: g * 2 * np.maximum(x, 0),),
    "sigmoid": (lambda g, y, x: g * y * (1 - y),),
    "tanh": (lambda g, y, x: g * (1 - y * y),),
    "softplus": (lambda g, y, x: g * sigmoid(x),),
    "softcap": (lambda g, y, x, cap: g * (1 - (y / cap) ** 2),),
    "clamp": (lambda g, y, x, low, high: g * (y == x),),
    "softmax": (lambda g, y, x, axis: y * (g - (g * y).sum(axis, keepdims=True)),),
    "reshape": (lambda g, y, x, shape: g.reshape(x.shape),),
    "transpose": (lambda g, y, x, perm: g.transpose(np.argsort(perm)),),
    "narrow": (_gathered("narrow"),),
    "regroup": (_gathered("regroup"),),
    "rms_norm": (_rms_norm, lambda g, y, x, gamma, eps: g * OPS["rms_norm"](x, None, eps)),
    "layer_norm": (_layer_norm, lambda g, y, x, gamma, beta, eps: g * OPS["layer_norm"](x, None, None, eps), _same),
    "embed": (None, _embed),
    "positions": (None,),
    "linear": (_linear_input, _linear_weight, _same, lambda g, y, x, weight, bias, scale: g * (x @ weight.T)),
    "rope": (_rope, _rope_divisors),
    "temperature": (lambda g, y, x, temperature: OPS["temperature"](g, temperature),),
    "attend": attend_gradients,
}


def without_rule(nodes: Iterable[TracedTensor]) -> list[str]:
    """The ops among these nodes that have no gradient."""
    ops = {"attend by relative position" if "buckets" in node.attrs else node.op for node in nodes if node.inputs}
    return sorted(ops - GRADIENTS.keys())


def gradients(
    op: str, wanted: Sequence[bool], out: Array, inputs: Sequence[Any], attrs: Mapping[str, Any], grad: Array
) -> list[Array | None]:
    """The gradient of each wanted input of an op, and None for the others."""
    rules, given = GRADIENTS[op], (grad, out, *inputs)
    if callable(rules):
        found = rules(*given, **attrs)
    else:
        found = [rule(*given, **attrs) if rule and want else None for rule, want in zip(rules, wanted, strict=True)]
    return [
        _summed(np.asarray(each), np.shape(x)) if want and each is not None else None
        for each, x, want in zip(found, inputs, wanted, strict=True)
    ]


def _summed(grad: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    return np.reshape(grad.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)), shape)
