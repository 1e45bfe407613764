"""What the ops of `sparse.py` mean, in plain NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.program.attributes import Mask, Rope
from enginecheck.program.positional import frequencies, rotations

Array = NDArray[Any]


def _softmax(x: Array, axis: int) -> Any:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _whole_runs(tokens: int, ratio: int) -> Any:
    """[tokens, runs]: whether a run has ended by that token."""
    return np.arange(tokens // ratio) < np.arange(1, tokens + 1)[:, None] // ratio


def index_scores(q: Array, k: Array, weights: Array | None, ratio: int) -> Any:
    """[tokens, runs], with -inf for the runs that have not ended."""
    scores = np.maximum(q @ k[ratio - 1 :: ratio, 0].T, 0)
    scores = scores.sum(1) if weights is None else (weights[:, None] @ scores)[:, 0]
    return np.where(_whole_runs(len(q), ratio), scores, -np.inf)


def _select(q: Array, k: Array, weights: Array | None, top: int, ratio: int) -> Any:
    scores = np.pad(index_scores(q, k, weights, ratio), ((0, 0), (0, top)), constant_values=-np.inf)
    best = np.argsort(-scores, -1, kind="stable")[:, :top]
    return np.where(np.take_along_axis(scores, best, -1) == -np.inf, -1, best)


def picked(picks: Array, runs: int) -> Any:
    """[tokens, runs]: whether `select` chose a run."""
    chosen = np.zeros((len(picks), runs + 1), bool)
    np.put_along_axis(chosen, picks, True, -1)
    return chosen[:, :-1]


def picked_tokens(picks: Array, ratio: int) -> Any:
    """[tokens, tokens]: whether a key lies in a picked run, or in one that has not ended."""
    query, key = np.indices((len(picks), len(picks)))
    return picked(picks, len(picks))[query, key // ratio] | (key // ratio == (query + 1) // ratio)


def _run_mean(x: Array, ratio: int) -> Array:
    return np.stack([x[token - token % ratio : token + 1].mean(0) for token in range(len(x))])


def _compress(x: Array, gates: Array, bias: Array, size: int) -> Array:
    ratio, out = len(bias), np.empty((len(x), size), x.dtype)
    scores = gates + bias[np.arange(len(x)) % ratio]
    for token in range(len(x)):
        first = token - token % ratio
        before = slice(max(first - ratio, 0) if x.shape[1] > size else first, first)
        weights, values = (np.vstack((each[before, :size], each[first : token + 1, -size:])) for each in (scores, x))
        out[token] = (_softmax(weights, 0) * values).sum(0)
    return out


def trailing_rotations(rope: Rope, size: int, positions: Array, inverse: bool) -> Any:
    """[positions, cosines then sines] for all pairs of a head of `size`, of which the first do not turn."""
    cos, sin = np.split(rotations(frequencies(rope, None, 0), rope.magnitude, positions), 2, axis=1)
    still = np.zeros((len(positions), (size - rope.dims) // 2), np.float32)
    return np.concatenate((still + 1, cos, still, -sin if inverse else sin), axis=1)


def _trailing_rope(x: Array, rope: Rope, offset: int, inverse: bool) -> Array:
    cos, sin = np.split(trailing_rotations(rope, x.shape[-1], np.arange(len(x)) + offset, inverse)[:, None], 2, axis=-1)
    even, odd = x[..., ::2], x[..., 1::2]
    return np.stack((even * cos - odd * sin, odd * cos + even * sin), -1).reshape(x.shape)


def _compressed_attend(
    q: Array, kv: Array, entries: Array | None, picks: Array | None, sinks: Array, scale: float, mask: Mask, ratio: int
) -> Any:
    query, key = np.indices((len(q), len(q)))
    rows, seen = kv[:, 0], (abs(query - key) < (mask.window or len(q))) & ((key <= query) | (not mask.causal))
    if entries is not None:
        runs = _whole_runs(len(q), ratio) if picks is None else picked(picks, len(q) // ratio)
        rows, seen = np.vstack((rows, entries[ratio - 1 :: ratio, 0])), np.hstack((seen, runs))
    scores = np.where(seen[:, None], q @ rows.T * scale, -np.inf)
    extra = np.broadcast_to(sinks[:, None], (*scores.shape[:-1], 1))
    return _softmax(np.concatenate((scores, extra), -1), -1)[..., :-1] @ rows


def _grouped_linear(x: Array, weight: Array) -> Any:
    return (
        (x.reshape(len(x), len(weight), -1).swapaxes(0, 1) @ weight.swapaxes(1, 2)).swapaxes(0, 1).reshape(len(x), -1)
    )


def _mix_streams(streams: Array, y: Array, gates: Array, logits: Array, iterations: int, eps: float) -> Any:
    mix = _softmax(logits.reshape(*gates.shape, -1), -1) + eps
    for axis in (-2, *(-1, -2) * (iterations - 1)):
        mix = mix / (mix.sum(axis, keepdims=True) + eps)
    return 2 * _sigmoid(gates)[:, :, None] * y[:, None] + mix.swapaxes(1, 2) @ streams


SPARSE_OPS: dict[str, Callable[..., Any]] = {
    "select": _select,
    "compress": _compress,
    "run_mean": _run_mean,
    "trailing_rope": _trailing_rope,
    "compressed_attend": _compressed_attend,
    "grouped_linear": _grouped_linear,
    "spread": lambda x, count: x[:, None].repeat(count, 1),
    "collapse": lambda streams, gates, eps: ((_sigmoid(gates) + eps)[:, :, None] * streams).sum(1),
    "mix_streams": _mix_streams,
    "gated_mean": lambda streams, gates: (_sigmoid(gates).reshape(streams.shape) * streams).mean(1),
    "add_to_streams": lambda streams, y, gates: streams + 2 * _sigmoid(gates)[:, :, None] * y[:, None],
}
