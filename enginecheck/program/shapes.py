"""The shape that each op gives, and the shapes that it rejects.

A rule takes its inputs' shapes (None for an absent optional input) and the op's attributes. A dimension is a number,
or a name for a length that is not known until the program runs.
"""

from collections.abc import Callable
from itertools import zip_longest
from math import prod
from typing import Any

from enginecheck.program.attributes import Mask, Rope, Routing

Dim = int | str
Dims = tuple[Dim, ...]

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "tanh", "softplus")
POOLINGS = {
    "first": "the class token",
    "last": "the last token",
    "rest": "the patches' mean",
    "all": "the tokens' mean",
    "max": "the tokens' maximum",
    "sqrt": "the tokens' sum over the root of their number",
    "weighted": "the tokens' mean, weighted by position",
}


class ShapeError(ValueError):
    """An op was traced on shapes that it does not accept."""


def _require(condition: object, why: str) -> None:
    if not condition:
        raise ShapeError(why)


def _number(dim: Dim) -> int:
    if isinstance(dim, str):
        raise ShapeError(f"the axis of length {dim} has no fixed size")
    return dim


def _same(x: Dims, **_: Any) -> Dims:
    return x


def _leaf(shape: Dims, **_: Any) -> Dims:
    _require(all(isinstance(dim, str) or dim > 0 for dim in shape), f"{shape} has an axis that is not positive")
    return shape


def _broadcast(a: Dims, b: Dims) -> Dims:
    if a == b:
        return a
    pairs = list(zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]
    _require(all(m == n or 1 in (m, n) for m, n in pairs), "they do not broadcast")
    return tuple(n if m == 1 else m for m, n in pairs)


def _matmul(a: Dims, b: Dims) -> Dims:
    _require(a and b, "a scalar is no matrix")
    _require(a[-1] == b[-2 if len(b) > 1 else 0], "the inner sizes differ")
    return (*_broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def volume(shape: Dims) -> tuple[int, list[str]]:
    """The product of the fixed dimensions, and the names of the others."""
    size, names = 1, []
    for dim in shape:
        if isinstance(dim, str):
            names.append(dim)
        else:
            size *= dim
    return size, sorted(names)


def _reshape(x: Dims, shape: Dims) -> Dims:
    _require(volume(x) == volume(_leaf(shape)), f"{shape} holds another number of values")
    return shape


def _transpose(x: Dims, perm: tuple[int, ...]) -> Dims:
    _require(sorted(perm) == list(range(len(x))), f"{perm} is no permutation of the axes")
    return tuple(x[axis] for axis in perm)


def _narrow(x: Dims, axis: int, start: int, length: int, groups: int) -> Dims:
    size = _number(x[axis])
    _require(groups > 0 and size % groups == 0, f"axis {axis} does not divide into {groups} groups")
    _require(start >= 0 and 0 < length <= size // groups - start, f"{start}:{start + length} is outside axis {axis}")
    return (*x[:axis], length * groups, *x[axis + 1 :])


def _regroup(x: Dims, axis: int, groups: int, rows: int, columns: int) -> Dims:
    sizes = (groups, rows, columns)
    _require(min(sizes) > 0 and _number(x[axis]) % prod(sizes) == 0, f"axis {axis} does not divide into {sizes}")
    return x


def _norm(x: Dims, *terms: Dims | None, eps: float) -> Dims:
    _require(x, "a scalar has no axis to normalise")
    _require(all(term is None or (term and x[-len(term) :] == term) for term in terms), "the last axes differ")
    _require(eps >= 0, f"eps is {eps}")
    return x


def _xielu(x: Dims, *terms: Dims) -> Dims:
    _require(x and all(term in ((), (1,)) for term in terms), "a parameter is not one number")
    return x


def _embed(ids: Dims, table: Dims) -> Dims:
    _require(len(table) == 2, "the table is no matrix")
    return (*ids, table[1])


def _linear(x: Dims, weight: Dims, bias: Dims | None, scale: Dims | None) -> Dims:
    _require(x and len(weight) == 2 and x[-1] == weight[1], "the weight is not [out, in]")
    _require(bias in (None, weight[:1]) and scale in (None, (1,)), "the bias is not [out], or the scale not [1]")
    return (*x[:-1], weight[0])


def _by_head(*shapes: Dims, **_: Any) -> Dims:
    _require(all(len(shape) >= 3 for shape in shapes), "the axes are not [..., tokens, heads, size]")
    return shapes[0]


def _rope(x: Dims, divisors: Dims | None, rope: Rope) -> Dims:
    _require(0 < rope.dims <= _number(_by_head(x)[-1]) and rope.dims % 2 == 0, f"{rope.dims} values cannot be paired")
    _require(divisors in (None, (rope.dims // 2,)), "there is not one divisor for each pair")
    _require(rope.scaling != "longrope" or len(rope.short) == len(rope.long) == rope.dims // 2, "a factor is missing")
    return x


def _attend(q: Dims, k: Dims, v: Dims, sinks: Dims | None, *relative: Dims | None, **attrs: Any) -> Dims:
    _by_head(q, k, v)
    mask, slopes = attrs["mask"], attrs["slopes"]
    if relative:
        table = (attrs["buckets"].count, *q[-2:])
        fitting = all(term in (None, want) for term, want in zip(relative, (table[:2], table, table), strict=True))
        _require(fitting and q == k, "there is not one relative term for each bucket and head")
    _require(q[:-3] == k[:-3] and k[:-1] == v[:-1] and q[-1] == k[-1], "queries, keys and values do not agree")
    _require(q[-3] == k[-3] or mask == Mask(causal=False), "a mask needs as many keys as queries")
    _require(_number(q[-2]) % _number(k[-2]) == 0, "the heads are no multiple of the key and value heads")
    _require(sinks in (None, q[-2:-1]) and len(slopes) in (0, q[-2]), "there is not one sink or slope for each head")
    return (*q[:-1], v[-1])


def _latent_attend(
    q: Dims, q_rope: Dims, latent: Dims, k_rope: Dims, keys: Dims, values: Dims, *picks: Dims, **attrs: Any
) -> Dims:
    _by_head(q, q_rope, k_rope, keys, values)
    _require(q[:-1] == q_rope[:-1] and k_rope == (*q[:-2], 1, q_rope[-1]), "the rotated parts do not agree")
    _require(latent[:-1] == q[:-2] and keys == (*q[-2:], latent[-1]), "the keys are not [heads, size, rank]")
    _require(values == (q[-2], values[1], latent[-1]), "the values are not [heads, size, rank]")
    _require(all(len(q) == 3 and each[:-1] == q[:1] for each in picks), "the picks are not [tokens, top]")
    _require(not picks or attrs["mask"] == Mask(), "picks take the place of all but the causal mask")
    return (*q[:-1], values[1])


def _causal_conv(x: Dims, taps: Dims, bias: Dims | None) -> Dims:
    _require(len(x) >= 2 and len(taps) == 2 and taps[0] == x[-1], "the taps are not [channels, taps]")
    _require(bias in (None, x[-1:]), "the bias is not [channels]")
    return x


def _delta_rule(q: Dims, k: Dims, v: Dims, decay: Dims, beta: Dims, eps: float) -> Dims:
    _by_head(q, k, v)
    _require(q == k and q[:-2] == v[:-2] and beta == v[:-1], "the inputs do not agree")
    _require(decay in (beta, (*beta, k[-1])), "there is not one decay for each head, or for each channel of its key")
    _require(_number(v[-2]) % _number(k[-2]) == 0, "the value heads are no multiple of the key heads")
    return v


def _scan(x: Dims, dt: Dims | None, b: Dims, c: Dims, a: Dims, d: Dims | None) -> Dims:
    _by_head(x, b, c)
    _require(dt in (None, x[:-1]) and b == c and b[:-2] == x[:-2] and d in (None, x[-2:-1]), "the inputs do not agree")
    _require(a in (x[-2:-1], (x[-2], b[-1])), "there is not one rate for each head, or for each value of its state")
    _require(_number(x[-2]) % _number(b[-2]) == 0, "the heads are no multiple of the groups")
    return x


def _route(logits: Dims, bias: Dims | None, scales: Dims | None, *listed: Dims, routing: Routing) -> Dims:
    _require(not listed or _embed(*listed) == (*logits[:-1], routing.top), "the table is not [ids, top]")
    _require(logits and bias in (None, logits[-1:]) and scales in (None, logits[-1:]), "the experts' counts differ")
    size, rest = divmod(_number(logits[-1]), max(routing.groups, 1))
    _require(not rest and 0 < routing.keep <= routing.groups and 0 < routing.group_top <= size, "the groups do not fit")
    _require(0 < routing.top <= routing.keep * size, f"there are not {routing.top} experts to choose from")
    extras = bias or routing.groups > 1 or routing.normalize
    _require(routing.scoring != "sparsemixer" or not extras, "sparsemixer takes no bias, groups or normalising")
    return logits


def _experts(
    x: Dims, weights: Dims, gate: Dims | None, up: Dims, down: Dims, *terms: Dims | None, **attrs: Any
) -> Dims:
    _require(x and len(up) == 3 and up[2] == x[-1] and gate in (None, up), "a bank is not [experts, out, in]")
    _require(down == (up[0], up[2], up[1]) and weights == (*x[:-1], up[0]), "the banks and the weights do not agree")
    wanted, biases, factors = (gate and gate[:2], up[:2], down[:2]), terms[:3], terms[3:]
    _require(set(factors) <= {None, up[:1]} and not (factors and any(biases)), "a factor does not fit")
    _require(all(bias in (None, want) for bias, want in zip(biases, wanted, strict=True)), "a bias does not fit")
    _require(attrs["activation"] in ACTIVATIONS, f"there is no activation {attrs['activation']!r}")
    return x


def _patch_embed(
    pixels: Dims, weight: Dims, bias: Dims | None, token: Dims | None, positions: Dims, **attrs: Any
) -> Dims:
    _require(
        len(pixels) == 3 and len(weight) == 4 and weight[1] == pixels[0], "the weight is not [out, channels, h, w]"
    )
    _require(bias in (None, weight[:1]) and token in (None, weight[:1]), "the bias or the class token is not [out]")
    _require(positions == (prod(attrs["grid"]) + (token is not None), weight[0]), "there is not one position a token")
    return ("tokens", weight[0])


def _pool(x: Dims, parts: tuple[str, ...]) -> Dims:
    _require(len(x) == 2 and parts and set(parts) <= POOLINGS.keys(), "it is not [tokens, size], or no part")
    return (1, _number(x[1]) * len(parts))


def _neighbours(x: Dims, count: int, stride: int = 1) -> Dims:
    _require(len(x) == 2 and count > 0 and count % 2, "it is not [tokens, size], or the count is not odd")
    return (x[0] if stride == 1 else -(-_number(x[0]) // stride), _number(x[1]) * count)


def _patchify(pixels: Dims, size: int, **_: Any) -> Dims:
    _require(len(pixels) == 3, "it is not [channels, height, width]")
    return ("patches", _number(pixels[0]) * size * size)


def _axial_rope(x: Dims, grid: Dims, **_: Any) -> Dims:
    _require(_number(_by_head(x)[-1]) % 4 == 0, f"a head of {x[-1]} values has no equal pairs for rows and columns")
    return x


def _merge_patches(x: Dims, grid: Dims, size: int, how: str, first: int) -> Dims:
    _require(x[:-1] == grid[:-1], "there is not one row for each patch")
    return ("tokens", _number(x[-1]) * (1 if how == "mean" else size * size))


def _concat(a: Dims, b: Dims) -> Dims:
    _require(len(a) == 2 and a[:-1] == b[:-1], "the rows differ")
    return (a[0], _number(a[1]) + _number(b[1]))


def _select(q: Dims, k: Dims, weights: Dims | None, top: int, ratio: int) -> Dims:
    _require(len(q) == 3 and k == (q[0], 1, q[2]) and weights in (None, q[:2]), "the inputs do not agree")
    _require(min(top, ratio) > 0, "there is nothing to pick")
    return (q[0], top)


def _compress(x: Dims, gates: Dims, bias: Dims, size: int) -> Dims:
    _require(len(x) == 2 and x == gates and x[1] in (size, 2 * size), "values and gates are not one or two entries")
    _require(bias[1:] == x[1:], "the bias is not [ratio, width]")
    return (x[0], size)


def _run_mean(x: Dims, ratio: int) -> Dims:
    _require(len(x) == 2 and ratio > 0, "it is not [tokens, size], or there is no ratio")
    return x


def _offset_rope(x: Dims, rope: Rope, offset: int) -> Dims:
    _require(len(x) == 3 and rope.scaling not in ("dynamic", "longrope"), "the rope is not a fixed one of one sequence")
    return _rope(x, None, rope)


def _sparse_attend(q: Dims, k: Dims, v: Dims, picks: Dims, scale: float, ratio: int) -> Dims:
    _require(len(q) == 3 and picks[:-1] == q[:1] and ratio > 0, "the picks are not [tokens, top] of runs")
    return _attend(q, k, v, None, mask=Mask(), slopes=())


def _trailing_rope(x: Dims, rope: Rope, **_: Any) -> Dims:
    _require(len(_rope(x, None, rope)) == 3 and _number(x[-1]) % 2 == 0, f"a head of {x[-1]} values cannot be paired")
    _require(rope.adjacent and rope.scaling not in ("dynamic", "longrope"), "the rope is not a fixed one of pairs")
    return x


def _compressed_attend(q: Dims, kv: Dims, entries: Dims | None, picks: Dims | None, sinks: Dims, **attrs: Any) -> Dims:
    _require(len(q) == 3 and kv == (q[0], 1, q[2]) and entries in (None, kv), "the keys are not one head")
    _require(picks is None or (entries and picks[:-1] == q[:1]), "the picks are not [tokens, top] of entries")
    _require(sinks == q[1:2] and attrs["ratio"] > 0, "there is not one sink for each head, or no ratio")
    _require(attrs["mask"].window and not attrs["mask"].chunk, "the mask is no window")
    return q


def _grouped_linear(x: Dims, weight: Dims) -> Dims:
    _require(len(weight) == 3 and x[1:] == (volume(weight[::2])[0],), "the weight is not [groups, out, in]")
    return (x[0], volume(weight[:2])[0])


def _collapse(streams: Dims, gates: Dims, **_: Any) -> Dims:
    _require(len(streams) == 3 and gates == streams[:2], "there is not one gate for each stream")
    return streams[::2]


def _mix_streams(streams: Dims, y: Dims, gates: Dims, logits: Dims, iterations: int, eps: float) -> Dims:
    _require(y == _collapse(streams, gates) and iterations > 0, "the block's output is not one stream")
    _require(logits == (y[0], _number(gates[1]) ** 2), "there is not one logit for each pair of streams")
    return streams


def _gated_mean(streams: Dims, gates: Dims) -> Dims:
    _require(len(streams) == 3 and gates == (streams[0], volume(streams[1:])[0]), "there is not one gate a value")
    return streams[::2]


def _add_to_streams(streams: Dims, y: Dims, gates: Dims) -> Dims:
    _require(y == _collapse(streams, gates), "the block's output is not one stream")
    return streams


RULES: dict[str, Callable[..., Dims]] = {
    **dict.fromkeys(("input", "weight", "stack", "constant", "sinusoids"), _leaf),
    **dict.fromkeys((*ACTIVATIONS, "neg", "exp", "scale", "shift", "softcap", "clamp", "softmax", "positions"), _same),
    **dict.fromkeys(("add", "sub", "mul", "div"), _broadcast),
    **dict.fromkeys(("rms_norm", "layer_norm"), _norm),
    "matmul": _matmul,
    "reshape": _reshape,
    "transpose": _transpose,
    "narrow": _narrow,
    "regroup": _regroup,
    "embed": _embed,
    "patch_embed": _patch_embed,
    "pool": _pool,
    "unit_length": _same,
    "round_int8": _same,
    "xielu": _xielu,
    "neighbours": _neighbours,
    "linear": _linear,
    "rope": _rope,
    "temperature": _by_head,
    "attend": _attend,
    "latent_attend": _latent_attend,
    "select": _select,
    "compress": _compress,
    "run_mean": _run_mean,
    "offset_rope": _offset_rope,
    "sparse_attend": _sparse_attend,
    "trailing_rope": _trailing_rope,
    "compressed_attend": _compressed_attend,
    "grouped_linear": _grouped_linear,
    "spread": lambda x, count: _leaf((*x[:-1], count, *x[-1:])),
    "collapse": _collapse,
    "mix_streams": _mix_streams,
    "gated_mean": _gated_mean,
    "add_to_streams": _add_to_streams,
    "causal_conv": _causal_conv,
    "delta_rule": _delta_rule,
    "scan": _scan,
    "route": _route,
    "experts": _experts,
    "patchify": _patchify,
    "patch_grid": lambda pixels, **_: ("patches", 2),
    "patch_positions": lambda grid, table, embedding, **_: (grid[0], table[-1]),
    "axial_rope": _axial_rope,
    "patch_attend": lambda q, k, v, grid, **_: _attend(q, k, v, None, mask=Mask(causal=False), slopes=()),
    "merge_patches": _merge_patches,
    "concat": _concat,
    "clip": lambda x, low, high: _broadcast(_broadcast(x, low), high),
}
