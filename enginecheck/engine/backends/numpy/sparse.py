"""The kernels of sparse_calls.py."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.numpy.step import NumpyMemory, NumpyStep
from enginecheck.engine.calls import Cache, Floats
from enginecheck.engine.sparse_calls import Compress, LookupIds, MixStreams, Select, Sinkhorn, SparseAttend


def _append(memory: NumpyMemory, cache: Cache, start: int, rows: Floats) -> None:
    """Store the rows of the positions that end an entry."""
    ending = rows[(-start - 1) % cache.ratio :: cache.ratio]
    heads = ending.reshape(len(ending), cache.heads, cache.key_size + cache.value_size).swapaxes(0, 1)
    first = (start - memory.first(cache)) // cache.ratio
    places = slice(first, first + len(ending))
    memory.keys[cache.index][:, places] = heads[..., : cache.key_size]
    memory.values[cache.index][:, places] = heads[..., cache.key_size :]


def select(call: Select, step: NumpyStep) -> None:
    q, weights, out = step.split(call.q, call.weights.width), step[call.weights], step[call.out]
    out[:] = -1
    for memory, start, rows in step.sessions():
        _append(memory, call.cache, start, step[call.k][rows])
        for length, row in enumerate(range(rows.start, rows.stop), start + 1):
            keys = memory.keys[call.cache.index][0, : length // call.cache.ratio]
            costs = -(np.maximum(keys @ q[row].T, 0) @ weights[row])
            best = np.where(np.isnan(costs), np.inf, costs).argsort(kind="stable")[: call.out.width]
            out[row, : len(best)] = best


def sparse_attend(call: SparseAttend, step: NumpyStep) -> None:
    q, out = step.split(call.q, call.heads), step.split(call.out, call.heads)
    sinks = np.float32(-np.inf) if call.sinks is None else call.sinks[:, None]
    for memory, start, rows in step.sessions():
        for cache, fresh in ((call.cache, call.entries), (call.recent_cache, call.recent)):
            if cache and fresh:
                _append(memory, cache, start, step[fresh][rows])
        for length, row in enumerate(range(rows.start, rows.stop), start + 1):
            seen = _seen(call, memory, length, step[call.picks][row] if call.picks else None)
            keys = np.concatenate([memory.keys[cache.index][:, index] for cache, index in seen], 1)
            values = np.concatenate([memory.values[cache.index][:, index] for cache, index in seen], 1)
            values = values if values.shape[-1] else keys[..., : out.shape[-1]]
            grouped = (len(keys), call.heads // len(keys))
            scores = (q[row].reshape(*grouped, -1) @ keys.swapaxes(1, 2)).reshape(call.heads, -1) * call.scale
            peak = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sinks)
            weights = np.exp(scores - peak)
            weights /= weights.sum(-1, keepdims=True) + np.exp(sinks - peak)
            out[row] = (weights.reshape(*grouped, -1) @ values).reshape(call.heads, -1)


def _seen(
    call: SparseAttend, memory: NumpyMemory, length: int, picks: NDArray[np.int32] | None
) -> list[tuple[Cache, Any]]:
    """Each cache, with the entries in it that the last of `length` positions sees."""
    seen: list[tuple[Cache, Any]] = []
    if call.recent_cache:
        rows = length - memory.first(call.recent_cache)
        seen.append((call.recent_cache, slice(max(rows - call.window, 0), rows)))
    if call.cache and picks is None:
        seen.append((call.cache, slice(length // call.cache.ratio)))
    elif call.cache and picks is not None:
        count = length // call.cache.ratio
        runs = picks[(picks >= 0) & (picks < count // call.group), None] * call.group + np.arange(call.group)
        seen.append((call.cache, np.concatenate([runs.ravel(), np.arange(count - count % call.group, count)])))
    return seen


def compress(call: Compress, step: NumpyStep) -> None:
    parts, out = call.x.width // call.out.width, step[call.out]
    x, gates = step.split(call.x, parts), step.split(call.gates, parts)
    bias = call.bias.reshape(call.ratio, parts, -1)
    for memory, start, rows in step.sessions():
        state = memory.states[call.state.index].reshape(parts, 3, -1).copy()
        peak, total, weighted = state.swapaxes(0, 1)
        for position, row in enumerate(range(rows.start, rows.stop), start):
            score = gates[row] + bias[position % call.ratio]
            old = np.where(total == 0, score, peak)
            peak[:] = np.maximum(old, score)
            kept, weight = np.exp(old - peak), np.exp(score - peak)
            total[:], weighted[:] = total * kept + weight, weighted * kept + weight * x[row]
            out[row] = weighted[-1] / total[-1]
            if (position + 1) % call.ratio == 0:
                state[-1] = state[0]
                state[0] = 0
        step.update(memory, call.state, state.ravel())


def sinkhorn(call: Sinkhorn, step: NumpyStep) -> None:
    x, out = step.split(call.x, call.size), step.split(call.out, call.size)
    weights = np.exp(x - x.max(-1, keepdims=True))
    out[:] = weights / weights.sum(-1, keepdims=True) + call.eps
    for turn in range(1, 2 * call.iterations):
        out /= out.sum(-1 - turn % 2, keepdims=True) + call.eps


def mix_streams(call: MixStreams, step: NumpyStep) -> None:
    count = call.gates.width
    mixed = step.split(call.weights, count).swapaxes(1, 2) @ step.split(call.x, count)
    step.split(call.out, count)[:] = step[call.gates][:, :, None] * step[call.y][:, None] + mixed


def lookup_ids(call: LookupIds, step: NumpyStep) -> None:
    step[call.out][:] = call.table[step[call.ids][:, 0]]


KERNELS: dict[type, Callable[[Any, NumpyStep], None]] = {
    Select: select,
    SparseAttend: sparse_attend,
    Compress: compress,
    Sinkhorn: sinkhorn,
    MixStreams: mix_streams,
    LookupIds: lookup_ids,
}
