"""One spelling for each function: raise patterns of elementary ops to the larger ops, and drop what does nothing.

A rule sees a node whose inputs are canonical, and returns a simpler node for the same function, or None.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from enginecheck.program.attributes import Mask, float32
from enginecheck.program.graph import Graph
from enginecheck.program.shapes import Dims, volume
from enginecheck.program.tensor import TracedTensor as Node

Context = float  # the most tokens that the program will see
Rule = Callable[[Node, Context], Node | None]


def canonical(graph: Graph, context: int | None = None) -> Graph:
    """The same function of the same weights, for inputs of at most `context` tokens."""
    tracer = graph.output.tracer
    most = math.inf if context is None else context
    done: dict[Node | None, Node | None] = {None: None}

    def settle(node: Node) -> Node:
        """Recurses only into the few nodes that a rule has just made."""
        if (known := done.get(node)) is not None:
            return known
        inputs = tuple([done[each] if each in done else settle(each) for each in node.inputs])
        result = node if inputs == node.inputs else tracer.node(node.op, *inputs, **node.attrs)
        if (rule := _RULES.get(node.op)) and (simpler := rule(result, most)):
            result = settle(simpler)
        if result is not node and node in tracer.layers:
            tracer.layers.setdefault(result, tracer.layers[node])
        done[node] = done[result] = result
        return result

    for node in graph.nodes:
        output = settle(node)
    return graph if output is graph.output else Graph(output)


def _with(node: Node, **attrs: object) -> Node:
    return node.tracer.node(node.op, *node.inputs, **{**node.attrs, **attrs})


def _orders(node: Node) -> tuple[tuple[Node, Node], ...]:
    a, b = node.inputs
    return (a, b), (b, a)


def _scale(node: Node, _: Context) -> Node | None:
    x: Node = node.inputs[0]
    factor: float = node.attrs["factor"]
    if factor == 1:
        return x
    if x.op == "scale":
        return _unscaled(x)[0] * (factor * _unscaled(x)[1])
    if x.op == "tanh":
        inner, divisor = _unscaled(x.inputs[0])
        if math.isclose(divisor * factor, 1, rel_tol=1e-6):
            return inner.softcap(factor)
    return None


def _unscaled(node: Node) -> tuple[Node, float]:
    return (node.inputs[0], node.attrs["factor"]) if node.op == "scale" else (node, 1.0)


def _shift(node: Node, _: Context) -> Node | None:
    return node.inputs[0] if node.attrs["amount"] == 0 else None


def _clamp(node: Node, _: Context) -> Node | None:
    x: Node = node.inputs[0]
    least = 0 if x.op == "softplus" else -math.inf
    return x if node.attrs["low"] <= least and node.attrs["high"] == math.inf else None


def _reshape(node: Node, _: Context) -> Node | None:
    x: Node = node.inputs[0]
    if x.shape == node.shape:
        return x
    if x.op == "transpose" and not x.constant and x.rank > node.rank:
        return _squeezed_first(x, node.shape)
    added = node.rank - x.rank
    if x.op == "transpose" and not x.constant and node.shape == (1,) * added + x.shape:
        source: Node = x.inputs[0]
        perm = (*range(added), *(axis + added for axis in x.attrs["perm"]))
        return source.reshape((1,) * added + source.shape).transpose(perm)
    return x.inputs[0].reshape(node.shape) if x.op == "reshape" else None


def _squeezed_first(x: Node, shape: Dims) -> Node | None:
    """A transpose that then loses axes of length 1, as a transpose of what has lost them already."""
    kept = list(range(x.rank))
    for axis in [axis for axis in kept if x.shape[axis] == 1][: x.rank - len(shape)]:
        kept.remove(axis)
    if tuple(x.shape[axis] for axis in kept) != shape:
        return None
    source: Node = x.inputs[0]
    order = [x.attrs["perm"][axis] for axis in kept]
    return source.reshape([source.shape[axis] for axis in sorted(order)]).transpose([*map(sorted(order).index, order)])


def _transpose(node: Node, _: Context) -> Node | None:
    x: Node = node.inputs[0]
    perm = node.attrs["perm"]
    if perm == tuple(range(x.rank)):
        return x
    return x.inputs[0].transpose([x.attrs["perm"][axis] for axis in perm]) if x.op == "transpose" else None


def _narrow(node: Node, _: Context) -> Node | None:
    """A part of a fused projection is the projection by a part of its weight."""
    x: Node = node.inputs[0]
    if x.shape == node.shape:
        return x
    if x.constant or x.op not in ("linear", "transpose", "reshape"):
        return None
    source: Node = x.inputs[0]
    axis, start, length, groups = node.attrs.values()
    if x.op == "transpose":
        return source.narrow(x.attrs["perm"][axis], start, length, groups).transpose(x.attrs["perm"])
    if x.op == "reshape":
        last = source.rank - 1
        if source.op != "linear" or axis < last or x.shape[:last] != source.shape[:last]:
            return None
        outer, inner = volume(x.shape[last:axis])[0], volume(x.shape[axis + 1 :])[0]
        return source.narrow(-1, start * inner, length * inner, groups * outer).reshape(node.shape)
    weight, bias, scale = x.inputs[1:]
    part = (0, start, length, groups)
    return source.linear(weight.narrow(*part), bias and bias.narrow(*part), scale) if axis == x.rank - 1 else None


def _regroup(node: Node, _: Context) -> Node | None:
    return node.inputs[0] if 1 in (node.attrs["rows"], node.attrs["columns"]) else None


def _add(node: Node, _: Context) -> Node | None:
    for x, term in _orders(node):
        if x.op in ("linear", "layer_norm") and x.inputs[2] is None and (bias := _row(term, x)):
            return x.tracer.node(x.op, *x.inputs[:2], bias, *x.inputs[3:], **x.attrs)
    return None


def _row(term: Node, x: Node) -> Node | None:
    """As a vector, a constant with one value for each column of `x`: [size], [1, size] and so on."""
    if term.constant and 0 < term.rank <= x.rank and term.shape == (1,) * (term.rank - 1) + x.shape[-1:]:
        return term if term.rank == 1 else term.reshape(x.shape[-1:])
    return None


def _mul(node: Node, _: Context) -> Node | None:
    for x, y in _orders(node):
        if y.op == "sigmoid":
            gate: Node = y.inputs[0]
            if gate is x:
                return gate.silu()
            if x.op == "mul" and gate in x.inputs:
                return gate.silu() * next(up for first, up in _orders(x) if first is gate)
        if x is y and x.op == "relu":
            return x.tracer.node("relu2", *x.inputs)
        if x.op in ("rms_norm", "layer_norm") and not any(x.inputs[1:]) and (gain := _row(y, x)):
            return x.tracer.node(x.op, x.inputs[0], gain, *x.inputs[2:], **x.attrs)
    return None


def _matmul(node: Node, _: Context) -> Node | None:
    x: Node = node.inputs[0]
    y: Node = node.inputs[1]
    if y.constant and y.rank == 2 and not x.constant:
        return x.linear(y.t())
    if x.op != "softmax" or x.attrs["axis"] != x.rank - 1:
        return None
    scores, scale = _unscaled(x.inputs[0])
    if scores.op != "matmul":
        return None
    (q, q_scale), (k, k_scale), v = _unscaled(scores.inputs[0]), _unscaled(scores.inputs[1]), y
    if not (q.rank == k.rank == v.rank >= 2 and q.shape[:-2] == k.shape[:-2] == v.shape[:-2]):
        return None
    if not isinstance(q.shape[-1], int) or (q.rank > 2 and q.op == "transpose" and not isinstance(q.shape[-3], int)):
        return None
    scale, mask = scale * q_scale * k_scale, Mask(causal=False)
    apart: Dims = q.inputs[0].shape if q.op == "reshape" else ()
    while len(apart) > 4 and apart[0] == 1:
        apart = apart[1:]
    if len(apart) > q.rank and apart[-2:] == q.shape[-2:]:  # [batch * heads, tokens, size]
        lead = apart[:-2]
        q, v = q.reshape(lead + q.shape[-2:]), v.reshape(lead + v.shape[-2:])
        k = k.reshape(lead + k.shape[-2:]) if k.op == "reshape" else k.t().reshape(lead + k.t().shape[-2:]).t()
        return (((q @ k) * scale).softmax() @ v).reshape(node.shape)
    if q.rank > 2 and q.op == "transpose":  # [..., heads, tokens, size]
        swap = (*range(q.rank - 3), -2, -3, -1)
        return q.transpose(swap).attend(k.t().transpose(swap), v.transpose(swap), scale, mask).transpose(swap)
    return q.unsqueeze(-2).attend(k.t().unsqueeze(-2), v.unsqueeze(-2), scale, mask).squeeze(-2)


def _attend(node: Node, context: Context) -> Node | None:
    """A scale on the queries is one on the scores, and the batch axes are those of the queries' projection."""
    q: Node = node.inputs[0]
    rows = q.inputs[0].shape[:-1] if q.op == "reshape" else ()
    if rows[-1:] == q.shape[-3:-2] and rows[:-1] != q.shape[:-3] and volume(rows[:-1]) == volume(q.shape[:-3]):
        heads = [each.reshape(rows[:-1] + each.shape[-3:]) for each in node.inputs[:3]]
        return node.tracer.node("attend", *heads, *node.inputs[3:], **node.attrs).reshape(node.shape)
    unscaled, factor = _unscaled(q.inputs[0] if q.op == "reshape" else q)
    if factor == 1 or "buckets" in node.attrs:
        return _masked(node, context)
    attrs = {**node.attrs, "scale": float32(node.attrs["scale"] * factor)}
    return node.tracer.node("attend", unscaled.reshape(q.shape), *node.inputs[1:], **attrs)


def _masked(node: Node, context: Context) -> Node | None:
    mask = node.attrs["mask"]
    idle = {name: None for name in ("window", "chunk") if (getattr(mask, name) or 0) >= _longest(node, context)}
    return _with(node, mask=replace(mask, **idle)) if idle else None


def _rope(node: Node, context: Context) -> Node | None:
    rope = node.attrs["rope"]
    idle = rope.scaling in ("linear", "yarn", "llama3") and rope.factor == 1
    if idle or (rope.scaling == "dynamic" and _longest(node, context) <= rope.original):
        return _with(node, rope=replace(rope, scaling="none", factor=1.0, original=0, band=()))
    return None


def _temperature(node: Node, context: Context) -> Node | None:
    setting = node.attrs["temperature"]
    idle = not setting.power and _longest(node, context) + setting.offset <= setting.length
    return node.inputs[0] if idle or not setting.beta else None


def _longest(node: Node, context: Context) -> float:
    """The most tokens that [..., tokens, heads, size] can hold."""
    length = node.shape[-3]
    return length if isinstance(length, int) else context


_RULES: dict[str, Rule] = {
    "scale": _scale,
    "shift": _shift,
    "clamp": _clamp,
    "reshape": _reshape,
    "transpose": _transpose,
    "narrow": _narrow,
    "regroup": _regroup,
    "add": _add,
    "mul": _mul,
    "matmul": _matmul,
    "attend": _attend,
    "latent_attend": _masked,
    "rope": _rope,
    "temperature": _temperature,
}
