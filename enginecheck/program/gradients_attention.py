"""The gradient of `attend`. It works through the queries in bands, and skips the keys that a band cannot see."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from enginecheck.program.attributes import Mask
from enginecheck.program.reference import Array

_BAND = 64


class Band(NamedTuple):
    """Some queries' attention, as [..., KV heads, group, queries, keys]."""

    queries: slice
    keys: slice
    weights: Array
    capped: Array | None  # the scores after the soft cap, over the cap
    sunk: Array | None  # the sink's weight


def grouped(x: Array, kv_heads: int) -> Array:
    """[..., tokens, heads, size] as [..., KV heads, group, tokens, size]."""
    return np.moveaxis(x.reshape(*x.shape[:-2], kv_heads, -1, x.shape[-1]), -4, -2)


def ungrouped(x: Array) -> Array:
    """The inverse of `grouped`."""
    x = np.moveaxis(x, -2, -4)
    return x.reshape(*x.shape[:-3], -1, x.shape[-1])


def bands(
    q: Array, k: Array, sinks: Array | None, scale: float, mask: Mask, softcap: float | None, slopes: tuple[float, ...]
) -> Iterator[Band]:
    """The attention weights of grouped queries and keys."""
    by_head = (*q.shape[-4:-2], 1, 1)
    for start in range(0, q.shape[-2], _BAND):
        queries = slice(start, min(start + _BAND, q.shape[-2]))
        first = 0 if mask.window is None else max(0, start - mask.window + 1)
        keys = slice(first, queries.stop if mask.causal else k.shape[-2])
        query, key = np.ogrid[queries, keys]
        scores = (q[..., queries, :] * scale) @ k[..., keys, :].swapaxes(-1, -2)
        capped = sunk = None
        if softcap is not None:
            capped = np.tanh(scores / softcap)
            scores = capped * softcap
        if slopes:
            scores -= (np.reshape(slopes, by_head) * abs(query - key)).astype(scores.dtype)
        hidden = (key > query) & mask.causal
        if mask.window is not None:
            hidden |= abs(query - key) >= mask.window
        if mask.chunk is not None:
            hidden |= query // mask.chunk != key // mask.chunk
        np.copyto(scores, -np.inf, where=hidden)
        top = scores.max(-1, keepdims=True)
        if sinks is not None:
            top = np.maximum(top, sinks.reshape(by_head))
            sunk = np.exp(sinks.reshape(by_head) - top)
        scores -= top
        np.exp(scores, out=scores)
        total = scores.sum(-1, keepdims=True) + (0 if sunk is None else sunk)
        scores /= total
        yield Band(queries, keys, scores, capped, None if sunk is None else sunk / total)


def attend_gradients(
    grad: Array, out: Array, q: Array, k: Array, v: Array, sinks: Array | None, scale: float, **attrs: Any
) -> tuple[Array, Array, Array, Array | None]:
    """The gradients of the queries, keys, values and sinks. The weights are computed again, as they are large."""
    grad, out, q, k, v = (grouped(each, k.shape[-2]) for each in (grad, out, q, k, v))
    to_q, to_k, to_v = (np.zeros(each.shape, grad.dtype) for each in (q, k, v))
    to_sinks = np.zeros(q.shape[-4:-2], grad.dtype)
    mean = (grad * out).sum(-1, keepdims=True)
    for queries, keys, weights, capped, sunk in bands(q, k, sinks, scale, **attrs):
        to_v[..., keys, :] += (weights.swapaxes(-1, -2) @ grad[..., queries, :]).sum(-3, keepdims=True)
        to_scores = grad[..., queries, :] @ v[..., keys, :].swapaxes(-1, -2)
        to_scores -= mean[..., queries, :]
        to_scores *= weights
        if capped is not None:
            to_scores *= 1 - capped * capped
        if sunk is not None:
            to_sinks -= (sunk * mean[..., queries, :]).sum((-1, -2)).reshape(-1, *to_sinks.shape).sum(0)
        to_q[..., queries, :] = to_scores @ k[..., keys, :]
        to_k[..., keys, :] += (to_scores.swapaxes(-1, -2) @ q[..., queries, :]).sum(-3, keepdims=True)
    return (
        ungrouped(to_q * scale),
        ungrouped(to_k * scale),
        ungrouped(to_v),
        None if sinks is None else to_sinks.ravel(),
    )
