"""The ops of program/sparse.py, as kernel calls."""

from collections.abc import Callable

import numpy as np

from enginecheck.engine import calls, sparse_calls
from enginecheck.engine.calls import Buffer, Cache
from enginecheck.engine.compile.emitter import Emitter
from enginecheck.lowering.caches import entry_caches, is_absorbed
from enginecheck.lowering.units.base import name_of
from enginecheck.program import TracedTensor as Node
from enginecheck.program.positional import frequencies, rotations
from enginecheck.program.sparse_reference import trailing_rotations
from enginecheck.refusals import CheckpointError
from enginecheck.refusals.words import shown


def _caches(e: Emitter, node: Node) -> list[Cache]:
    """If a step takes whole sequences, the layers use them in turn."""
    found = []
    for place, shape in enumerate(entry_caches(node, e.views.is_float)):
        window = 0 if place else e.windows.get(node, 0)
        cache = Cache(len(e.caches), *shape[:3], ratio=shape.ratio, window=window)
        found.append(e.caches.setdefault((shape if e.whole else node, place), cache))
    return found


def _filled(e: Emitter, value: float, width: int) -> Buffer:
    return e.by_position(("filled", value, width), width, lambda at, _: np.full((len(at), width), value))


def _select(e: Emitter, node: Node) -> Buffer:
    (q, k), out = (e.values[each] for each in node.inputs[:2]), e.buffer(node.size(), integer=True)
    weights = e.values[node.inputs[2]] if node.inputs[2] else _filled(e, 1.0, node.inputs[0].size(-2))
    e.calls.append(sparse_calls.Select(out, q, weights, k, *_caches(e, node)))
    return out


def attend_to_picks(e: Emitter, node: Node) -> Buffer:
    """A `latent_attend` op with picks, in either of the two forms that it has without them."""
    q, q_rope, latent, k_rope, picks = (e.values[each] for each in (*node.inputs[:4], node.inputs[6]))
    (keys, values), heads, (cache,) = node.inputs[4:6], node.size(-2), _caches(e, node)

    def attend(size: int, q: Buffer, entries: Buffer) -> Buffer:
        q = e.join(q, q_rope, heads)
        return e.call(sparse_calls.SparseAttend, heads * size, q, heads, node.attrs["scale"], entries, cache, picks)

    if is_absorbed(node, e.views.is_float):
        mixed = attend(latent.width, e.bank(q, None, e.views.matrices(keys.t())), e.join(latent, k_rope, 1))
        return e.bank(mixed, None, e.views.matrices(values))
    k, v = (e.bank(latent, None, e.views.matrices(each)) for each in (keys, values))
    return attend(node.size(), q, e.join(e.join(k, k_rope, heads, shared=True), v, heads))


def _compress(e: Emitter, node: Node) -> Buffer:
    x, gates, bias = node.inputs
    settings = (e.views.vector(bias), bias.size(0), e.state(node))
    return e.call(sparse_calls.Compress, node.size(), e.values[x], e.values[gates], *settings)


def _run_mean(e: Emitter, node: Node) -> Buffer:
    x, ratio = e.values[node.inputs[0]], node.attrs["ratio"]
    equal = (_filled(e, 0.0, x.width), np.zeros((ratio, x.width), np.float32))
    return e.call(sparse_calls.Compress, x.width, x, *equal, ratio, e.state(node))


def _offset_rope(e: Emitter, node: Node) -> Buffer:
    x, (rope, offset) = e.values[node.inputs[0]], node.attrs.values()
    fixed = frequencies(rope, None, 0)
    table = e.by_position(
        ("offset", rope, offset), rope.dims, lambda at, _: rotations(fixed, rope.magnitude, at + offset)
    )
    return e.call(calls.Rotate, x.width, x, table, node.size(), rope.adjacent)


def _sparse_attend(e: Emitter, node: Node) -> Buffer:
    (q, k, v, picks), heads, (cache,) = (e.values[each] for each in node.inputs), node.size(-2), _caches(e, node)
    arguments = (q, heads, node.attrs["scale"], e.join(k, v, cache.heads), cache, picks, node.attrs["ratio"])
    return e.call(sparse_calls.SparseAttend, heads * node.size(), *arguments)


def _trailing_rope(e: Emitter, node: Node) -> Buffer:
    x, size, (rope, offset, inverse) = e.values[node.inputs[0]], node.size(), node.attrs.values()
    table = e.by_position(
        (rope, size, offset, inverse), size, lambda at, _: trailing_rotations(rope, size, at + offset, inverse)
    )
    return e.call(calls.Rotate, x.width, x, table, size, True)


def _compressed_attend(e: Emitter, node: Node) -> Buffer:
    q, kv = (e.values[each] for each in node.inputs[:2])
    entries, picks = (each and e.values[each] for each in node.inputs[2:4])
    recent, cache = (*_caches(e, node), None)[:2]
    window = {"recent": kv, "recent_cache": recent, "window": node.attrs["mask"].window}
    arguments = (q, node.size(-2), node.attrs["scale"], entries, cache, picks)
    return e.call(sparse_calls.SparseAttend, q.width, *arguments, **window, sinks=e.views.vector(node.inputs[4]))


def listed_experts(e: Emitter, route: Node) -> Buffer:
    """The experts of `route_by_table`. Only the table's values show whether they name any."""
    (ids, table), experts = route.inputs[3:], route.size()
    numbers, out = e.views.computed(table), e.buffer(table.size(), integer=True)
    if not 0 <= numbers.min() <= numbers.max() < experts:
        why = f"{shown(name_of(table) or 'a table')} names experts outside 0 to {experts - 1}"
        raise CheckpointError(why, code="source.damaged")
    e.calls.append(sparse_calls.LookupIds(out, e.values[ids], np.ascontiguousarray(numbers, np.int32)))
    return out


def _gate(e: Emitter, logits: Node) -> Buffer:
    return e.call(calls.Activate, logits.size(), e.values[logits], "sigmoid")


def _collapse(e: Emitter, node: Node) -> Buffer:
    streams, gates = node.inputs
    return e.call(calls.Mix, node.size(), e.values[streams], e.affine(_gate(e, gates), None, node.attrs["eps"]))


def _mix_streams(e: Emitter, node: Node) -> Buffer:
    streams, y, gates, logits = node.inputs
    mix = e.call(sparse_calls.Sinkhorn, logits.size(), e.values[logits], gates.size(), *node.attrs.values())
    x = e.values[streams]
    return e.call(sparse_calls.MixStreams, x.width, x, mix, e.values[y], e.affine(_gate(e, gates), 2.0))


def _gated_mean(e: Emitter, node: Node) -> Buffer:
    streams, gates = (e.values[each] for each in node.inputs)
    gated = e.call(calls.Activate, streams.width, gates, "sigmoid", times=streams)
    return e.affine(e.call(calls.Mix, node.size(), gated, None), node.size() / streams.width)


def _spread(e: Emitter, x: Node, streams: Node) -> Buffer:
    return e.gather(e.values[x], np.tile(np.arange(x.size()), streams.size(1)))


def _add_to_streams(e: Emitter, node: Node) -> Buffer:
    streams, y, gates = node.inputs
    x = e.values[streams]
    update = e.call(calls.Combine, x.width, _spread(e, y, node), e.affine(_gate(e, gates), 2.0), "mul")
    return e.call(calls.Combine, x.width, x, update, "add")


SPARSE_RECIPES: dict[str, Callable[[Emitter, Node], Buffer]] = {
    "select": _select,
    "compress": _compress,
    "run_mean": _run_mean,
    "offset_rope": _offset_rope,
    "sparse_attend": _sparse_attend,
    "trailing_rope": _trailing_rope,
    "compressed_attend": _compressed_attend,
    "grouped_linear": lambda e, node: e.bank(e.values[node.inputs[0]], None, e.views.matrices(node.inputs[1])),
    "spread": lambda e, node: _spread(e, node.inputs[0], node),
    "collapse": _collapse,
    "mix_streams": _mix_streams,
    "gated_mean": _gated_mean,
    "add_to_streams": _add_to_streams,
}
