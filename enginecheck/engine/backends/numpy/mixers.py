"""The kernels that carry something from token to token."""

import numpy as np

from enginecheck.engine.backends.numpy.step import NumpyStep
from enginecheck.engine.calls import Attend, Convolve, DeltaRule, Floats, Indices, Scan

SCORES = 1 << 21  # the most attention scores that are held at once, unless one query alone has more


def attend(call: Attend, step: NumpyStep) -> None:
    q, out = step.split(call.q, call.heads), step.split(call.out, call.heads)
    for memory, start, rows in step.sessions():
        keys, values = memory.keys[call.cache.index], memory.values[call.cache.index]
        end, origin = start + rows.stop - rows.start, memory.first(call.cache)
        if call.k is not None and call.v is not None:
            new = slice(start - origin, end - origin)
            keys[:, new] = step.split(call.k, call.cache.heads)[rows].swapaxes(0, 1)
            values[:, new] = step.split(call.v, call.cache.heads)[rows].swapaxes(0, 1)
        if call.cross and call.span:
            end = int(step[call.span][rows.start, 1]) + 1
        stride = max(1, SCORES // (call.heads * end))
        for first in range(0, rows.stop - rows.start, stride):
            some = slice(first, first + stride)
            span = step[call.span][rows][some] if call.span else None
            by_query = step.split(call.query_bias, call.heads)[rows][some] if call.query_bias else None
            by_key = step.split(call.key_bias, call.heads)[rows] if call.key_bias else None
            terms = span, by_query, by_key
            out[rows][some] = attention(call, q[rows][some], keys, values, start + first, end, *terms, origin)


def attention(
    call: Attend,
    q: Floats,
    keys: Floats,
    values: Floats,
    start: int,
    end: int,
    span: Indices | None = None,
    by_query: Floats | None = None,
    by_key: Floats | None = None,
    origin: int = 0,
) -> Floats:
    """The result for queries [count, heads, size] at positions from `start`, over a cache from `origin` to `end`."""
    count, shared = len(q), call.cache.heads
    p = np.arange(start, start + count)[:, None]
    lowest = np.maximum(p - call.window + 1, 0) if call.window else np.zeros_like(p)
    highest = p if call.causal else np.minimum(p + min(call.window or end, end), end) - 1
    if call.chunk:
        lowest = np.maximum(lowest, p - p % call.chunk)
        highest = np.minimum(highest, p - p % call.chunk + call.chunk - 1)
    if span is not None:
        lowest = np.maximum(lowest, np.minimum(span[:, :1], p))
        highest = span[:, 1:].clip(0 if call.cross else p, end - 1)
    j = np.arange(lowest[0, 0], highest[-1, 0] + 1)
    seen = slice(j[0] - origin, j[-1] + 1 - origin)

    grouped = q.swapaxes(0, 1).reshape(shared, -1, q.shape[-1])
    scores = (grouped @ keys[:, seen].swapaxes(1, 2)).reshape(call.heads, count, len(j))
    scores *= call.scale
    if call.softcap:
        scores = call.softcap * np.tanh(scores / call.softcap)
    if call.slopes is not None:
        scores -= call.slopes[:, None, None] * abs(j - p).astype(np.float32)
    if call.buckets is not None:
        bucket = call.buckets[(j - p).clip(-call.reach, call.reach) + call.reach]
        if call.bias is not None:
            scores += call.bias.T[:, bucket]
        for terms, row in ((by_query, p - start), (by_key, j)):
            if terms is not None:
                scores += terms.swapaxes(0, 1)[:, row, bucket]
    if call.causal or call.window or call.chunk or span is not None:
        np.copyto(scores, -np.inf, where=(j > highest) | (j < lowest))

    sinks = np.float32(-np.inf) if call.sinks is None else call.sinks[:, None, None]
    peak = np.maximum(scores.max(-1, keepdims=True), sinks)
    weights = np.exp(scores - peak, out=scores)
    weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - peak)
    out: Floats = weights.reshape(shared, -1, len(j)) @ values[:, seen]
    return out.reshape(call.heads, count, -1).swapaxes(0, 1)


def convolve(call: Convolve, step: NumpyStep) -> None:
    for memory, _, rows in step.sessions():
        count = rows.stop - rows.start
        x = np.concatenate([memory.states[call.state.index].reshape(-1, call.x.width), step[call.x][rows]])
        out = step[call.out][rows]
        out[:] = 0 if call.bias is None else call.bias
        for i, tap in enumerate(call.taps):
            out += tap * x[i : i + count]
        step.update(memory, call.state, x[count:].flatten())


def delta_rule(call: DeltaRule, step: NumpyStep) -> None:
    heads = call.beta.width
    q, k = (np.repeat(step.split(x, call.key_heads), heads // call.key_heads, axis=1) for x in (call.q, call.k))
    v, out = step.split(call.v, heads), step.split(call.out, heads)
    decay, beta = np.exp(step.split(call.decay, heads)), step[call.beta]
    for memory, _, rows in step.sessions():
        state = memory.states[call.state.index].reshape(heads, k.shape[-1], v.shape[-1]).copy()
        for t in range(rows.start, rows.stop):
            state *= decay[t, :, :, None]
            error = v[t, :, None] - k[t, :, None] @ state
            state += k[t, :, :, None] * (beta[t, :, None, None] * error)
            out[t] = (q[t, :, None] @ state)[:, 0]
        step.update(memory, call.state, state.ravel())


def scan(call: Scan, step: NumpyStep) -> None:
    heads = call.dt.width
    b, c = (np.repeat(step.split(x, call.groups), heads // call.groups, axis=1) for x in (call.b, call.c))
    x, dt, out = step.split(call.x, heads), step[call.dt], step.split(call.out, heads)
    rates = call.a.reshape(heads, 1, -1)
    for memory, _, rows in step.sessions():
        state = memory.states[call.state.index].reshape(heads, x.shape[-1], b.shape[-1]).copy()
        for t in range(rows.start, rows.stop):
            state *= np.exp(dt[t, :, None, None] * rates)
            state += (dt[t, :, None] * x[t])[:, :, None] * b[t, :, None]
            out[t] = (state @ c[t, :, :, None])[..., 0] + call.d[:, None] * x[t]
        step.update(memory, call.state, state.ravel())
