"""Each op that a unit expands into, as kernel calls. This is all that the backends know of the units."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine import calls
from enginecheck.engine.calls import Buffer, Floats
from enginecheck.engine.compile.crossing import attend_across
from enginecheck.engine.compile.emitter import Emitter, row
from enginecheck.engine.compile.encoding import neighbours, relative_options, unit_length
from enginecheck.engine.compile.sparse import SPARSE_RECIPES, attend_to_picks, listed_experts
from enginecheck.engine.compile.views import Matrices
from enginecheck.lowering.caches import has_picks, is_absorbed, is_cross
from enginecheck.program import ACTIVATIONS, Mask, Rope
from enginecheck.program import TracedTensor as Node
from enginecheck.program.positional import frequencies, rotations, temperatures


def width(node: Node) -> int:
    """The number of a node's values for one token."""
    return math.prod(node.size(axis) for axis in range(1, node.rank))


def _buffers(e: Emitter, node: Node, count: int = 1) -> list[Buffer]:
    return [e.values[each] for each in node.inputs[:count]]


def activate(e: Emitter, x: Buffer, function: str, times: Buffer | None = None) -> Buffer:
    """An activation, and the product that follows it in a gate."""
    kernel = ("swish", 1.702) if function == "quick_gelu" else (function,)
    return e.call(calls.Activate, x.width, x, *kernel, times=times)


def _activation(e: Emitter, node: Node) -> Buffer:
    return activate(e, e.values[node.inputs[0]], node.op)


def _softcap_or_clamp(e: Emitter, node: Node) -> Buffer:
    return e.call(calls.Activate, width(node), *_buffers(e, node), node.op, *node.attrs.values())


def _xielu(e: Emitter, node: Node) -> Buffer:
    terms = (e.views.vector(each).item() for each in node.inputs[1:])
    return e.call(calls.Xielu, width(node), *_buffers(e, node), *terms)


def _combine(e: Emitter, node: Node) -> Buffer:
    x, y = sorted(node.inputs, key=lambda each: (each.constant, each.constant or -width(each)))
    if y.constant:
        return e.affine(e.values[x], **{"scale" if node.op == "mul" else "shift": e.views.vector(y)})
    return e.call(calls.Combine, width(node), e.values[x], e.values[y], node.op)


def _norm(e: Emitter, node: Node) -> Buffer:
    gain, bias = (row(e.views.optional(each), width(node)) for each in (*node.inputs[1:], None)[:2])
    settings = (node.size(), node.attrs["eps"], node.op == "layer_norm")
    return e.call(calls.Normalize, width(node), *_buffers(e, node), *settings, gain, bias)


def _embed(e: Emitter, node: Node) -> Buffer:
    (table,), _, columns = e.views.matrices(node.inputs[1])
    key = (node.inputs[0], id(table))
    if key not in e.shared:  # each layer may take its own columns of one table
        e.shared[key] = e.call(calls.Lookup, table.columns, *_buffers(e, node), table)
    return e.gather(e.shared[key], columns)


def _positions(e: Emitter, node: Node) -> Buffer:
    offset = node.attrs["offset"]
    return e.by_position(node, 1, lambda positions, _: positions[:, None] + offset, integer=True)


def _rope_table(rope: Rope, divisors: Floats | None) -> Callable[[NDArray[np.int64], int], Floats]:
    fixed = None if rope.scaling in ("dynamic", "longrope") else frequencies(rope, divisors, 0)

    def fill(positions: NDArray[np.int64], length: int) -> Floats:
        return rotations(frequencies(rope, divisors, length) if fixed is None else fixed, rope.magnitude, positions)

    return fill


def _rope(e: Emitter, node: Node) -> Buffer:
    rope, divisors = node.attrs["rope"], node.inputs[1]
    key = (rope, divisors)
    if key not in e.positional:
        e.by_position(key, rope.dims, _rope_table(rope, e.views.optional(divisors)))
    return e.call(calls.Rotate, width(node), *_buffers(e, node), e.positional[key].buffer, node.size(), rope.adjacent)


def _temperature(e: Emitter, node: Node) -> Buffer:
    setting = node.attrs["temperature"]
    factors = e.by_position(setting, 1, lambda positions, _: temperatures(setting, positions)[:, None])
    return e.call(calls.Combine, width(node), *_buffers(e, node), factors, "mul")


def _mask_options(mask: Mask) -> dict[str, int]:
    return {"window": mask.window or 0, "chunk": mask.chunk or 0, "causal": mask.causal}


def _attend(e: Emitter, node: Node) -> Buffer:
    if is_cross(node):
        return attend_across(e, node)
    q, k, v, sinks = node.inputs[:4]
    cache, new = e.cache(node)
    fresh = (e.values[k], e.values[v]) if new else (None, None)
    attrs = node.attrs
    options: dict[str, Any] = {**_mask_options(attrs["mask"]), "softcap": attrs["softcap"] or 0.0}
    options |= {"span": e.spans.get(node)}
    options |= {"sinks": e.views.optional(sinks), "slopes": row(attrs["slopes"] or None, q.size(-2))}
    if "buckets" in attrs:
        options |= relative_options(e, node)
    return e.call(calls.Attend, width(node), e.values[q], *fresh, cache, q.size(-2), attrs["scale"], **options)


def _latent_attend(e: Emitter, node: Node) -> Buffer:
    if has_picks(node):
        return attend_to_picks(e, node)
    q, q_rope, latent, k_rope = _buffers(e, node, 4)
    keys, values = node.inputs[4:]
    heads = node.size(-2)
    options: dict[str, Any] = {"heads": heads, "scale": node.attrs["scale"], **_mask_options(node.attrs["mask"])}
    cache, _ = e.cache(node)
    if is_absorbed(node, e.views.is_float):
        # With the key matrix on the queries' side, the cache holds the latent alone, as one head for all.
        q = e.join(e.bank(q, None, e.views.matrices(keys.t())), q_rope, heads)
        mixed = e.call(calls.Attend, heads * latent.width, q, e.join(latent, k_rope, 1), latent, cache, **options)
        return e.bank(mixed, None, e.views.matrices(values))
    # Quantised rows cannot be read as columns, so that here each head's keys and values are made and cached.
    k, v = (e.bank(latent, None, e.views.matrices(each)) for each in (keys, values))
    q, k = e.join(q, q_rope, heads), e.join(k, k_rope, heads, shared=True)
    return e.call(calls.Attend, width(node), q, k, v, cache, **options)


def _causal_conv(e: Emitter, node: Node) -> Buffer:
    taps = np.ascontiguousarray(e.views.vector(node.inputs[1]).T)
    return e.call(
        calls.Convolve, width(node), *_buffers(e, node), taps, e.views.optional(node.inputs[2]), e.state(node)
    )


def _delta_rule(e: Emitter, node: Node) -> Buffer:
    q, k, v, decay, beta = _buffers(e, node, 5)
    heads, size = node.inputs[1].size(-2), node.inputs[1].size()

    def normalized(x: Buffer, factor: float) -> Buffer:
        gain = row(factor / math.sqrt(size), x.width)
        return e.call(calls.Normalize, x.width, x, size, node.attrs["eps"] / size, False, gain, None)

    q, k = normalized(q, 1 / math.sqrt(size)), normalized(k, 1.0)
    return e.call(calls.DeltaRule, v.width, q, k, v, decay, beta, heads, e.state(node))


def _scan(e: Emitter, node: Node) -> Buffer:
    x, dt, b, c, a, d = node.inputs
    heads = node.size(-2)
    steps = e.values[dt] if dt else e.by_position(("ones", heads), heads, lambda at, _: np.ones((len(at), heads)))
    terms = e.views.vector(a), e.views.vector(d) if d else np.zeros(heads, np.float32)
    inputs = e.values[x], steps, e.values[b], e.values[c]
    return e.call(calls.Scan, width(node), *inputs, *terms, b.size(-2), e.state(node), a.rank == 2)


def _route(e: Emitter, node: Node) -> Buffer:
    """Gives the chosen experts' weights, and leaves their ids in `shared`."""
    (logits,), routing = _buffers(e, node), node.attrs["routing"]
    bias, scales = map(e.views.optional, node.inputs[1:3])
    if routing.scoring == "softmax":
        scores = e.call(calls.Softmax, logits.width, logits)
    else:
        scores = logits if routing.scoring == "sparsemixer" else activate(e, logits, routing.scoring.replace("-", "_"))
    # Logits order the experts as their scores do, and do not round to ties where a sigmoid saturates.
    ranked = logits if routing.biased_logits or (bias is None and routing.groups == 1) else scores
    ranking = (ranked, bias, routing.groups, routing.keep, routing.group_top)
    ids = e.shared[node] = listed_experts(e, node) if node.inputs[3:] else e.call(calls.Route, routing.top, *ranking)
    if routing.scoring == "sparsemixer":
        weights = e.call(calls.SparseMix, routing.top, logits, ids, 2 * routing.jitter)
    else:
        weights = e.call(calls.Pick, routing.top, scores, ids, routing.normalize, routing.eps)
    if scales is not None:
        each = e.call(calls.Pick, routing.top, e.affine(scores, 0.0, scales), ids, False)
        weights = e.call(calls.Combine, routing.top, weights, each, "mul")
    return e.affine(weights, None if routing.scale == 1 else routing.scale)


def _experts(e: Emitter, node: Node) -> Buffer:
    x, weights = _buffers(e, node, 2)
    ids, attrs = e.shared[node.inputs[1]], node.attrs
    to_gate, to_up, to_down = (each and e.views.matrices(each) for each in node.inputs[2:5])
    gate_bias, up_bias, down_bias = map(e.views.optional, node.inputs[5:8])

    def scaled(product: Buffer, which: int) -> Buffer:
        if (factors := e.views.optional(node.inputs[8 + which]) if node.inputs[8:] else None) is None:
            return product
        each = e.affine(e.values[node.inputs[1].inputs[0]], 0.0, factors)  # a row of them, for each of the router's
        return e.call(calls.Combine, product.width, product, e.call(calls.Pick, ids.width, each, ids, False), "mul")

    if attrs["weigh_input"]:
        copies = e.gather(x, np.tile(np.arange(x.width), ids.width))
        x = e.call(calls.Combine, copies.width, copies, weights, "mul")
    if to_gate and _are_interleaved(to_gate, to_up):  # one product serves both
        both = e.bank(x, ids, to_gate._replace(rows=None), _interleaved(to_gate, gate_bias, to_up, up_bias))
        gate, up = (e.gather(both, each.rows, ids.width) for each in (to_gate, to_up))
    else:
        gate, up = to_gate and e.bank(x, ids, to_gate, gate_bias), e.bank(x, ids, to_up, up_bias)
    gate, up = gate and scaled(gate, 0), scaled(up, 1)
    if (limit := attrs["limit"]) is not None:
        up = e.call(calls.Activate, up.width, up, "clamp", -limit, limit)
    up = e.affine(up, None, attrs["up_shift"] or None)
    if gate and "late_limit" in attrs:
        hidden = e.call(calls.Activate, up.width, activate(e, gate, attrs["activation"]), "clamp", -math.inf, limit, up)
    elif gate:
        gate = gate if limit is None else e.call(calls.Activate, gate.width, gate, "clamp", -math.inf, limit)
        hidden = activate(e, gate, attrs["activation"], up)
    else:
        hidden = activate(e, up, attrs["activation"])
    down = scaled(e.bank(hidden, ids, to_down, down_bias), 2)
    return e.call(calls.Mix, width(node), down, None if attrs["weigh_input"] else weights)


def _are_interleaved(gate: Matrices, up: Matrices) -> bool:
    """Whether they are different rows of one stored bank."""
    return gate.items is up.items and gate.rows is not None and up.rows is not None and up.columns is gate.columns


def _interleaved(gate: Matrices, gate_bias: Floats | None, up: Matrices, up_bias: Floats | None) -> Floats | None:
    spread = [each for each in (gate.spread(gate_bias), up.spread(up_bias)) if each is not None]
    return np.sum(spread, axis=0) if spread else None


RECIPES: dict[str, Callable[[Emitter, Node], Buffer]] = {
    **dict.fromkeys(ACTIVATIONS, _activation),
    **dict.fromkeys(("softcap", "clamp"), _softcap_or_clamp),
    **dict.fromkeys(("add", "mul"), _combine),
    **dict.fromkeys(("rms_norm", "layer_norm"), _norm),
    "reshape": lambda e, node: e.values[node.inputs[0]],
    "scale": lambda e, node: e.affine(e.values[node.inputs[0]], node.attrs["factor"]),
    "shift": lambda e, node: e.affine(e.values[node.inputs[0]], None, node.attrs["amount"]),
    "xielu": _xielu,
    "round_int8": lambda e, node: e.call(calls.RoundInt8, width(node), *_buffers(e, node)),
    "embed": _embed,
    "positions": _positions,
    "rope": _rope,
    "temperature": _temperature,
    "attend": _attend,
    "neighbours": neighbours,
    "unit_length": unit_length,
    "latent_attend": _latent_attend,
    "causal_conv": _causal_conv,
    "delta_rule": _delta_rule,
    "scan": _scan,
    "route": _route,
    "experts": _experts,
    **SPARSE_RECIPES,
}
