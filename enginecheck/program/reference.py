"""What each op means, in plain NumPy. A function takes the op's inputs (None where absent) and its attributes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.program.attributes import Buckets, Mask, Rope, Routing, Temperature
from enginecheck.program.images import offsets, patches, pool
from enginecheck.program.patches import PATCH_OPS
from enginecheck.program.positional import bucket_of, frequencies, rotations, sinusoids, temperatures
from enginecheck.program.sparse_reference import SPARSE_OPS, picked, picked_tokens

Array = NDArray[Any]

_erf = np.vectorize(math.erf, otypes=[np.float64])


def _softplus(x: Array) -> Any:
    return np.logaddexp(0, x)


def _sigmoid(x: Array) -> Any:
    return np.exp(-_softplus(-x))


def _softmax(x: Array, axis: int = -1) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _affine(x: Array, scale: Array | None, shift: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def _rms_norm(x: Array, gamma: Array | None, eps: float) -> Array:
    return _affine(x / np.sqrt((x * x).mean(-1, keepdims=True) + eps), gamma, None)


def _layer_norm(x: Array, gamma: Array | None, beta: Array | None, eps: float) -> Array:
    return _affine(_rms_norm(x - x.mean(-1, keepdims=True), gamma, eps), None, beta)


def _xielu(x: Array, positive: Array, negative: Array, beta: Array, eps: Array) -> Any:
    return beta * x + np.where(x > 0, positive * x * x, negative * (np.expm1(np.minimum(x, eps)) - x))


def _round_int8(x: Array) -> Any:
    scale = 127 / np.maximum(abs(x).max(-1, keepdims=True), 1e-5)
    return np.rint(x * scale) / scale


def _narrow(x: Array, axis: int, start: int, length: int, groups: int) -> Array:
    return x.take(np.arange(x.shape[axis]).reshape(groups, -1)[:, start : start + length].ravel(), axis)


def _regroup(x: Array, axis: int, groups: int, rows: int, columns: int) -> Array:
    return x.take(np.arange(x.shape[axis]).reshape(groups, rows, columns, -1).swapaxes(1, 2).ravel(), axis)


def _embed(ids: Array, table: Array) -> Array:
    if not np.issubdtype(ids.dtype, np.integer) or ids.min() < 0 or ids.max() >= len(table):
        raise ValueError(f"embed takes whole numbers from 0 to {len(table) - 1}")
    return table[ids]


def _positions(ids: Array, offset: int, skip_padding: bool = False) -> Any:
    counted = ids != offset - 1 if skip_padding else np.ones(ids.shape, bool)
    return counted.cumsum(-1) * counted + offset - 1


def _neighbours(x: Array, count: int, stride: int = 1) -> Array:
    padded = np.pad(x, ((count // 2, count // 2), (0, 0)))
    return np.stack([padded[i : i + len(x) : stride] for i in range(count)], -1).reshape(-1, x.shape[1] * count)


def _rope(x: Array, divisors: Array | None, rope: Rope, offset: int = 0) -> Array:
    length, half = x.shape[-3], rope.dims // 2
    table = rotations(frequencies(rope, divisors, length), rope.magnitude, np.arange(length) + offset)[:, None]
    cos, sin = table[..., :half], table[..., half:]
    first = slice(0, rope.dims, 2) if rope.adjacent else slice(0, half)
    second = slice(1, rope.dims, 2) if rope.adjacent else slice(half, rope.dims)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def _temperature(x: Array, temperature: Temperature) -> Any:
    return x * temperatures(temperature, np.arange(x.shape[-3]))[:, None, None]


def _attend(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    bias: Array | None = None,
    keys: Array | None = None,
    queries: Array | None = None,
    *,
    scale: float,
    mask: Mask,
    softcap: float | None = None,
    slopes: tuple[float, ...] = (),
    buckets: Buckets | None = None,
    seen: Array | None = None,
) -> Any:
    k, v = (each.repeat(q.shape[-2] // each.shape[-2], axis=-2).swapaxes(-2, -3) for each in (k, v))
    scores = q.swapaxes(-2, -3) @ k.swapaxes(-1, -2) * scale
    query, key = np.indices(scores.shape[-2:])
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if slopes:
        scores = scores - (np.array(slopes)[:, None, None] * abs(query - key)).astype(scores.dtype)
    if buckets:
        bucket = bucket_of(buckets, key - query)
        if bias is not None:
            scores = scores + bias.T[:, bucket]
        if keys is not None:
            scores = scores + scale * (q.swapaxes(-2, -3) @ keys.transpose(1, 2, 0))[..., query, bucket]
        if queries is not None:
            scores = scores + scale * (k @ queries.transpose(1, 2, 0))[..., key, bucket]
    if mask.causal:
        scores = np.where(key <= query, scores, -np.inf)
    if mask.window is not None:
        scores = np.where(abs(query - key) < mask.window, scores, -np.inf)
    if mask.chunk is not None:
        scores = np.where(query // mask.chunk == key // mask.chunk, scores, -np.inf)
    if seen is not None:
        scores = np.where(seen, scores, -np.inf)
    if sinks is None:
        return (_softmax(scores) @ v).swapaxes(-2, -3)
    extra = np.broadcast_to(sinks[:, None, None], (*scores.shape[:-1], 1))
    return (_softmax(np.concatenate((scores, extra), -1))[..., :-1] @ v).swapaxes(-2, -3)


def _latent_attend(
    q: Array, q_rope: Array, latent: Array, k_rope: Array, keys: Array, values: Array, *picks: Array, **attrs: Any
) -> Any:
    k, v = (np.einsum("...r,hsr->...hs", latent, each) for each in (keys, values))
    k = np.concatenate((k, np.broadcast_to(k_rope, q_rope.shape)), -1)
    return _attend(
        np.concatenate((q, q_rope), -1), k, v, None, seen=picked(picks[0], len(q)) if picks else None, **attrs
    )


def _sparse_attend(q: Array, k: Array, v: Array, picks: Array, scale: float, ratio: int) -> Any:
    return _attend(q, k, v, None, scale=scale, mask=Mask(), seen=picked_tokens(picks, ratio))


def _causal_conv(x: Array, taps: Array, bias: Array | None) -> Array:
    length, count = x.shape[-2], taps.shape[1]
    padded = np.pad(x, [*[(0, 0)] * (x.ndim - 2), (count - 1, 0), (0, 0)])
    return _affine(np.sum([padded[..., i : i + length, :] * taps[:, i] for i in range(count)], axis=0), None, bias)


def _delta_rule(q: Array, k: Array, v: Array, decay: Array, beta: Array, eps: float) -> Array:
    q, k = (each / np.sqrt((each * each).sum(-1, keepdims=True) + eps) for each in (q, k))
    q, k = (each.repeat(v.shape[-2] // each.shape[-2], axis=-2) for each in (q * q.shape[-1] ** -0.5, k))
    state = np.zeros((*v.shape[:-3], v.shape[-2], k.shape[-1], v.shape[-1]), v.dtype)
    out, decay = np.empty_like(v), decay.reshape(*beta.shape, -1)
    for t in range(v.shape[-3]):
        key = k[..., t, :, :, None]
        state = state * np.exp(decay[..., t, :, :, None])
        error = (v[..., t, :, :] - (key * state).sum(-2)) * beta[..., t, :, None]
        state = state + key * error[..., None, :]
        out[..., t, :, :] = (q[..., t, :, :, None] * state).sum(-2)
    return out


def _scan(x: Array, dt: Array | None, b: Array, c: Array, a: Array, d: Array | None) -> Array:
    b, c = (each.repeat(x.shape[-2] // each.shape[-2], axis=-2) for each in (b, c))
    state = np.zeros((*x.shape[:-3], *x.shape[-2:], b.shape[-1]), x.dtype)
    out: Array = np.zeros_like(x) if d is None else x * d[:, None]
    for t in range(x.shape[-3]):
        step = 1 if dt is None else dt[..., t, :, None, None]
        state = state * np.exp(step * a.reshape(len(a), 1, -1)) + step * x[..., t, :, :, None] * b[..., t, :, None, :]
        out[..., t, :, :] += (state * c[..., t, :, None, :]).sum(-1)
    return out


def _among_top(x: Array, count: int) -> Any:
    return np.argsort(np.argsort(-x, -1, kind="stable"), -1) < count


def _sparsemixer(logits: Array, routing: Routing) -> Array:
    scores, left = np.zeros_like(logits), logits
    for _ in range(routing.top):
        best, peak = _among_top(left, 1), left.max(-1, keepdims=True)
        with np.errstate(divide="ignore", invalid="ignore"):
            far = (peak - logits) / np.maximum(abs(logits), peak) > 2 * routing.jitter
        scores += best * _softmax(np.where(far, -np.inf, left))
        left = np.where(best, -np.inf, left)
    return scores


def _route(logits: Array, bias: Array | None, scales: Array | None, *listed: Array, routing: Routing) -> Array:
    if routing.scoring == "sparsemixer":
        scores = _sparsemixer(logits, routing)
    elif routing.scoring == "sqrt-softplus":
        scores = np.sqrt(_softplus(logits))
    else:
        scores = _softmax(logits) if routing.scoring == "softmax" else _sigmoid(logits)
    choice = _affine(logits if routing.biased_logits else scores, None, bias).reshape(
        *scores.shape[:-1], routing.groups, -1
    )
    kept = _among_top(np.sort(choice, -1)[..., -routing.group_top :].sum(-1), routing.keep)
    choice = np.where(kept[..., None], choice, -np.inf).reshape(scores.shape)
    counts = (_embed(*listed)[..., None] == np.arange(logits.shape[-1])).sum(-2, scores.dtype) if listed else None
    weights = scores * (_among_top(choice, routing.top) if counts is None else counts)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdims=True) + routing.eps)
    return _affine(weights * routing.scale, scales, None)


def _experts(
    x: Array,
    weights: Array,
    *tensors: Any,
    activation: str,
    limit: float | None,
    up_shift: float,
    weigh_input: bool,
    late_limit: bool = False,
) -> Array:
    def project(y: Array, which: int, expert: int) -> Array:
        bias, *factor = (None if each is None else each[expert] for each in tensors[which + 3 :: 3])
        return _affine(y @ tensors[which][expert].T, factor[0] if factor else None, bias)

    bound = np.inf if limit is None else limit
    out = np.zeros_like(x)
    for expert in range(weights.shape[-1]):
        chosen = weights[..., expert] != 0
        weight = weights[chosen][:, expert, None]
        y = x[chosen] * weight if weigh_input else x[chosen]
        hidden = project(y, 1, expert).clip(-bound, bound) + up_shift
        if tensors[0] is None:
            hidden = OPS[activation](hidden)
        elif late_limit:
            hidden = OPS[activation](project(y, 0, expert)).clip(None, bound) * hidden
        else:
            hidden = OPS[activation](project(y, 0, expert).clip(None, bound)) * hidden
        out[chosen] += project(hidden, 2, expert) * (1 if weigh_input else weight)
    return out


def _patch_embed(
    pixels: Array, weight: Array, bias: Array | None, token: Array | None, positions: Array, **layout: Any
) -> Any:
    rows, grid = patches(pixels, weight.shape[2:], leading=token is not None)
    return rows @ weight.reshape(len(weight), -1).T + offsets(
        bias, token, positions, grid, layout["grid"], layout["resize"]
    )


OPS: dict[str, Callable[..., Any]] = {
    "constant": lambda value, shape: np.full(shape, value, np.float32),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "exp": np.exp,
    "matmul": np.matmul,
    "scale": lambda x, factor: x * factor,
    "shift": lambda x, amount: x + amount,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2)).astype(x.dtype)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))) / 2,
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "softplus": _softplus,
    "softcap": lambda x, cap: cap * np.tanh(x / cap),
    "clamp": lambda x, low, high: np.clip(x, low, high),
    "xielu": _xielu,
    "round_int8": _round_int8,
    "softmax": _softmax,
    "reshape": lambda x, shape: x.reshape(shape),
    "transpose": lambda x, perm: x.transpose(perm),
    "narrow": _narrow,
    "regroup": _regroup,
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "embed": _embed,
    "positions": _positions,
    "patch_embed": _patch_embed,
    "pool": pool,
    "unit_length": lambda x: x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
    "neighbours": _neighbours,
    "sinusoids": sinusoids,
    "linear": lambda x, weight, bias, scale: _affine(x @ weight.T, scale, bias),
    "rope": _rope,
    "temperature": _temperature,
    "attend": _attend,
    "latent_attend": _latent_attend,
    "causal_conv": _causal_conv,
    "delta_rule": _delta_rule,
    "scan": _scan,
    "route": _route,
    "experts": _experts,
    "offset_rope": lambda x, rope, offset: _rope(x, None, rope, offset),
    "sparse_attend": _sparse_attend,
    **PATCH_OPS,
    **SPARSE_OPS,
}
