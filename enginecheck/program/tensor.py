"""A tensor that records ops instead of running them, and the tracer that interns them."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import MappingProxyType
from typing import Any, NamedTuple, TypeGuard

from enginecheck.program.attributes import Buckets, Mask, Rope, Routing, Temperature, float32
from enginecheck.program.shapes import ACTIVATIONS, RULES, Dim, Dims, ShapeError, volume

_CAUSAL = Mask()


class Tracer:
    """Makes a program's leaves, and holds its nodes. The same op on the same inputs is the same node."""

    def __init__(self) -> None:
        self.layer: int | None = None  # the layer that is being traced
        self.layers: dict[TracedTensor, int] = {}  # where each node was first traced
        self._nodes: dict[tuple[Any, ...], TracedTensor] = {}
        self._leaves: dict[str, TracedTensor] = {}

    def input(self, name: str, shape: Sequence[Dim]) -> TracedTensor:
        """A value that is given on each run. A string in `shape` names a length that may differ between runs."""
        return self._leaf("input", name, _dims(shape))

    def weight(self, name: str, shape: Sequence[int]) -> TracedTensor:
        """A stored tensor."""
        return self._leaf("weight", name, tuple(map(operator.index, shape)))

    def stack(self, names: Sequence[str], shape: Sequence[int]) -> TracedTensor:
        """Stored tensors of one shape along a new first axis: one node, however many experts there are."""
        return self.node("stack", names=tuple(names), shape=(len(names), *shape))

    def node(self, op: str, *inputs: TracedTensor | None, **attrs: Any) -> TracedTensor:
        """The node for an op. None stands for an absent optional input."""
        depth, constant = 0, op != "input"
        for each in inputs:
            if each is not None:
                if not isinstance(each, TracedTensor) or each.tracer is not self:
                    raise TypeError(f"{op} takes tensors of the same trace, not {each!r}")
                if not each.constant:
                    depth, constant = max(depth, each.depth + 1), False
        # The order of these operands changes nothing, so that a * b and b * a are one node.
        key = (op, frozenset(inputs) if op in ("add", "mul") else inputs, *attrs.items())
        node = self._nodes.get(key)
        if node is None:
            shapes = [None if each is None else each.shape for each in inputs]
            try:
                shape = RULES[op](*shapes, **attrs)
            except ShapeError as error:
                given = " and ".join(str(shape) for shape in shapes if shape is not None)
                raise ShapeError(f"{op} of {given or attrs.get('name')}: {error}") from None
            node = TracedTensor(self, op, inputs, MappingProxyType(attrs), shape, constant, depth)
            node = self._nodes.setdefault(key, node)
            if self.layer is not None:
                self.layers[node] = self.layer
        return node

    def _leaf(self, op: str, name: str, shape: Dims) -> TracedTensor:
        node = self.node(op, name=name, shape=shape)
        first = self._leaves.setdefault(name, node)
        if first is not node:
            raise ShapeError(f"{op} {name!r} of {shape}: that name is already the {first.op} of {first.shape}")
        return node


class Relative(NamedTuple):
    """What is added to a query's score for a key, by the bucket b of their distance. Any term may be absent."""

    buckets: Buckets
    bias: TracedTensor | None = None  # [buckets, heads]: bias[b]
    keys: TracedTensor | None = None  # [buckets, heads, size]: scale * q·keys[b]
    queries: TracedTensor | None = None  # [buckets, heads, size]: scale * k·queries[b]


def _dims(given: Sequence[Any]) -> Dims:
    """Accepts f(2, 3) as well as f((2, 3))."""
    if len(given) == 1 and isinstance(given[0], tuple | list):
        given = given[0]
    return tuple([dim if isinstance(dim, str) else operator.index(dim) for dim in given])


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class TracedTensor:
    """One node of a program. Its methods check shapes and return further nodes; nothing is computed."""

    tracer: Tracer
    op: str
    inputs: tuple[Any, ...]  # TracedTensors, with None for an absent optional input
    attrs: Mapping[str, Any]
    shape: Dims
    constant: bool  # it depends on weights alone
    depth: int  # the longest path from an input

    __array_ufunc__ = None  # makes NumPy scalars leave their operators to ours

    def __repr__(self) -> str:
        return f"TracedTensor({self.attrs.get('name', self.op)}, shape={self.shape})"

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def size(self, axis: int = -1) -> int:
        """The length of an axis whose length is fixed."""
        size = self.shape[self._axis("size", axis)]
        if isinstance(size, str):
            raise ShapeError(f"axis {axis} of {self.shape} has no fixed size")
        return size

    def _op(self, op: str, *others: TracedTensor | None, **attrs: Any) -> TracedTensor:
        return self.tracer.node(op, self, *others, **attrs)

    def _axis(self, op: str, axis: int, extra: int = 0) -> int:
        rank = len(self.shape) + extra
        if not -rank <= axis < rank:
            raise ShapeError(f"{op} of {self.shape}: there is no axis {axis}")
        return operator.index(axis) % rank

    # Arithmetic. A plain number is an attribute of a `scale` or `shift`, not a node.

    def __add__(self, other: TracedTensor | float) -> TracedTensor:
        return self._op("shift", amount=float32(other)) if _is_number(other) else self._binary("add", other)

    def __sub__(self, other: TracedTensor | float) -> TracedTensor:
        return self + -other if _is_number(other) else self._binary("sub", other)

    def __mul__(self, other: TracedTensor | float) -> TracedTensor:
        return self._op("scale", factor=float32(other)) if _is_number(other) else self._binary("mul", other)

    def __truediv__(self, other: TracedTensor | float) -> TracedTensor:
        return self * (1 / other) if _is_number(other) else self._binary("div", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> TracedTensor:
        return -self + other

    def __rtruediv__(self, other: float) -> TracedTensor:
        return self.tracer.node("constant", value=float32(other), shape=()) / self

    def __neg__(self) -> TracedTensor:
        return self._op("neg")

    def _binary(self, op: str, other: object) -> TracedTensor:
        if not isinstance(other, TracedTensor):
            raise TypeError(f"{op} takes a traced tensor, not {type(other).__name__}; declare an array as a weight")
        return self._op(op, other)

    def matmul(self, other: TracedTensor) -> TracedTensor:
        """The matrix product, with NumPy's rules for vectors and batch axes."""
        return self._binary("matmul", other)

    mm = __matmul__ = matmul

    # Functions of each value.

    def activate(self, function: str) -> TracedTensor:
        """One of ACTIVATIONS, by name."""
        if function not in ACTIVATIONS:
            raise ValueError(f"there is no activation {function!r}; there are {', '.join(ACTIVATIONS)}")
        return self._op(function)

    def gelu(self, approximate: bool = False) -> TracedTensor:
        """The exact GELU, or its tanh form."""
        return self._op("gelu_tanh" if approximate else "gelu")

    def silu(self) -> TracedTensor:
        """x * sigmoid(x)."""
        return self._op("silu")

    def relu(self) -> TracedTensor:
        """max(x, 0)."""
        return self._op("relu")

    def sigmoid(self) -> TracedTensor:
        """1 / (1 + exp(-x))."""
        return self._op("sigmoid")

    def tanh(self) -> TracedTensor:
        """The hyperbolic tangent."""
        return self._op("tanh")

    def softplus(self) -> TracedTensor:
        """log(1 + exp(x))."""
        return self._op("softplus")

    def exp(self) -> TracedTensor:
        """The exponential."""
        return self._op("exp")

    def softcap(self, cap: float) -> TracedTensor:
        """cap * tanh(x / cap)."""
        return self._op("softcap", cap=float32(cap))

    def clamp(self, low: float = -math.inf, high: float = math.inf) -> TracedTensor:
        """min(max(x, low), high)."""
        return self._op("clamp", low=float32(low), high=float32(high))

    def xielu(
        self, positive: TracedTensor, negative: TracedTensor, beta: TracedTensor, eps: TracedTensor
    ) -> TracedTensor:
        """beta * x, plus positive * x² above 0 and negative * (expm1(min(x, eps)) - x) below. Each is one number."""
        return self._op("xielu", positive, negative, beta, eps)

    def round_int8(self) -> TracedTensor:
        """Each row rounded to whole multiples of 1/127 of its largest magnitude."""
        return self._op("round_int8")

    # Movement.

    def reshape(self, *shape: Dim | Sequence[Dim]) -> TracedTensor:
        """The same values in another shape. One dimension may be -1."""
        dims = _dims(shape)
        if dims.count(-1) == 1:
            (have, names), (given, given_names) = volume(self.shape), volume(dims)
            free = [name for name in names if name not in given_names]
            if free or (given < 0 and have % given == 0):
                dims = tuple((free[0] if free else have // -given) if dim == -1 else dim for dim in dims)
        return self._op("reshape", shape=dims)

    def split_heads(self, heads: int) -> TracedTensor:
        """[..., heads * size] as [..., heads, size]."""
        return self._op("reshape", shape=(*self.shape[:-1], heads, self.size() // heads))

    def merge_heads(self) -> TracedTensor:
        """[..., heads, size] as [..., heads * size]."""
        return self._op("reshape", shape=(*self.shape[:-2], self.size(-2) * self.size()))

    def transpose(self, *perm: int | Sequence[int]) -> TracedTensor:
        """Axis i of the result is axis perm[i] of this tensor."""
        return self._op("transpose", perm=tuple(self._axis("transpose", int(axis)) for axis in _dims(perm)))

    permute = transpose

    def t(self) -> TracedTensor:
        """Swap the last two axes."""
        return self.transpose(*range(self._axis("t", -2)), -1, -2)

    def narrow(self, axis: int, start: int, length: int, groups: int = 1) -> TracedTensor:
        """`length` entries of an axis from `start`. With `groups`, those of each of that many equal runs."""
        return self._op("narrow", axis=self._axis("narrow", axis), start=start, length=length, groups=groups)

    def regroup(self, axis: int, groups: int, rows: int, columns: int) -> TracedTensor:
        """Reorder an axis: see it as [groups, rows, columns, rest], and swap rows with columns."""
        return self._op("regroup", axis=self._axis("regroup", axis), groups=groups, rows=rows, columns=columns)

    def unsqueeze(self, axis: int) -> TracedTensor:
        """Insert an axis of length 1."""
        axis = self._axis("unsqueeze", axis, extra=1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def squeeze(self, axis: int) -> TracedTensor:
        """Remove an axis of length 1."""
        axis = self._axis("squeeze", axis)
        if self.shape[axis] != 1:
            raise ShapeError(f"squeeze of {self.shape}: axis {axis} has length {self.shape[axis]}, not 1")
        return self.reshape(self.shape[:axis] + self.shape[axis + 1 :])

    # The larger ops. `reference.py` defines each in NumPy.

    def softmax(self, axis: int = -1) -> TracedTensor:
        """The softmax along an axis."""
        return self._op("softmax", axis=self._axis("softmax", axis))

    def layer_norm(self, gamma: TracedTensor | None, beta: TracedTensor | None, eps: float = 1e-5) -> TracedTensor:
        """(x - mean) / sqrt(variance + eps) over the last axis, times gamma, plus beta."""
        return self._op("layer_norm", gamma, beta, eps=float32(eps))

    def rms_norm(self, gamma: TracedTensor | None, eps: float = 1e-6) -> TracedTensor:
        """x / sqrt(mean(x²) + eps) over the last axis, times gamma."""
        return self._op("rms_norm", gamma, eps=float32(eps))

    def embed(self, table: TracedTensor) -> TracedTensor:
        """The rows of `table` that these ids name."""
        return self._op("embed", table)

    def positions(self, offset: int = 0, skip_padding: bool = False) -> TracedTensor:
        """The position of each of these ids in its sequence, plus `offset`.

        With `skip_padding`, the id `offset - 1` is padding: it is not counted, and that number is its position.
        """
        return self._op("positions", offset=offset, **({"skip_padding": True} if skip_padding else {}))

    def patch_embed(
        self,
        weight: TracedTensor,
        bias: TracedTensor | None,
        token: TracedTensor | None,
        positions: TracedTensor,
        grid: tuple[int, int],
        resize: bool = False,
    ) -> TracedTensor:
        """One image, [channels, height, width], as a class `token` and a projection of each patch, plus `positions`.

        Those are for a `grid` of patches. If they `resize`, any other grid gets their bicubic interpolation.
        """
        return self._op("patch_embed", weight, bias, token, positions, grid=grid, resize=resize)

    def pool(self, *parts: str) -> TracedTensor:
        """One row from [tokens, size]: side by side, each of these POOLINGS of the tokens."""
        return self._op("pool", parts=parts)

    def unit_length(self) -> TracedTensor:
        """Each row divided by its Euclidean length."""
        return self._op("unit_length")

    def neighbours(self, count: int, stride: int = 1) -> TracedTensor:
        """For every `stride`-th row, each value in the odd `count` of rows around it, with zeros past the ends."""
        return self._op("neighbours", count=count, **({"stride": stride} if stride > 1 else {}))

    def linear(
        self, weight: TracedTensor, bias: TracedTensor | None = None, scale: TracedTensor | None = None
    ) -> TracedTensor:
        """x @ weight.t() * scale + bias."""
        return self._op("linear", weight, bias, scale)

    def rope(self, rope: Rope, divisors: TracedTensor | None = None) -> TracedTensor:
        """Rotate [..., tokens, heads, size] by position. Stored `divisors` divide the frequencies."""
        return self._op("rope", divisors, rope=rope)

    def temperature(self, temperature: Temperature) -> TracedTensor:
        """Scale [..., tokens, heads, size] by position."""
        return self._op("temperature", temperature=temperature)

    def attend(
        self,
        k: TracedTensor,
        v: TracedTensor,
        scale: float | None = None,
        mask: Mask = _CAUSAL,
        softcap: float | None = None,
        sinks: TracedTensor | None = None,
        slopes: Sequence[float] = (),
        relative: Relative | None = None,
    ) -> TracedTensor:
        """Grouped-query softmax attention of these queries, all as [..., tokens, heads, size].

        A head's sink is one more score, with no value. Its slope times the distance to a key lowers that key's score.
        """
        scale = float32(self.size() ** -0.5 if scale is None else scale)
        cap = None if softcap is None else float32(softcap)
        attrs = {"scale": scale, "mask": mask, "softcap": cap, "slopes": tuple(map(float32, slopes))}
        if relative:
            return self._op("attend", k, v, sinks, *relative[1:], **attrs, buckets=relative.buckets)
        return self._op("attend", k, v, sinks, **attrs)

    def latent_attend(
        self,
        q_rope: TracedTensor,
        latent: TracedTensor,
        k_rope: TracedTensor,
        keys: TracedTensor,
        values: TracedTensor,
        scale: float,
        mask: Mask = _CAUSAL,
        picks: TracedTensor | None = None,
    ) -> TracedTensor:
        """Attention whose keys and values are made from one `latent` by [heads, size, rank] matrices.

        These queries meet those keys, and `q_rope` meets `k_rope`, which all heads share. `picks` limit what they see.
        """
        inputs = (q_rope, latent, k_rope, keys, values, *([picks] if picks else []))
        return self._op("latent_attend", *inputs, scale=float32(scale), mask=mask)

    def causal_conv(self, taps: TracedTensor, bias: TracedTensor | None = None) -> TracedTensor:
        """Convolve each channel of [..., tokens, channels] with its own taps. The last tap is the present token's."""
        return self._op("causal_conv", taps, bias)

    def delta_rule(
        self, k: TracedTensor, v: TracedTensor, decay: TracedTensor, beta: TracedTensor, eps: float = 1e-6
    ) -> TracedTensor:
        """The gated delta rule for these queries. Queries and keys are brought to unit length.

        `decay` is a log: one for each head, or for each channel of a head's key.
        """
        return self._op("delta_rule", k, v, decay, beta, eps=float32(eps))

    def scan(
        self, dt: TracedTensor | None, b: TracedTensor, c: TracedTensor, a: TracedTensor, d: TracedTensor | None
    ) -> TracedTensor:
        """The selective scan of [..., tokens, heads, size]. `a` is [heads] or [heads, state]; `dt` defaults to 1."""
        return self._op("scan", dt, b, c, a, d)

    def route(
        self, routing: Routing, bias: TracedTensor | None = None, scales: TracedTensor | None = None
    ) -> TracedTensor:
        """From a router's logits to each expert's weight, times `scales`. An expert that is not chosen has 0."""
        return self._op("route", bias, scales, routing=routing)

    def experts(
        self,
        weights: TracedTensor,
        banks: tuple[TracedTensor | None, TracedTensor, TracedTensor],
        biases: Sequence[TracedTensor | None] = (None, None, None),
        activation: str = "silu",
        limit: float | None = None,
        up_shift: float = 0.0,
        weigh_input: bool = False,
        late_limit: bool = False,
        factors: Sequence[TracedTensor | None] = (None, None, None),
    ) -> TracedTensor:
        """The weighted sum of a bank of FFNs. `banks` and `biases` are (gate, up, down), with no gate in a plain FFN.

        A `limit` bounds the gate from above and `up` from both sides, and then `up_shift` is added to `up`.
        A `late_limit` bounds the gate after its activation. Banks without biases may have `factors`, one an expert.
        """
        attrs = {"limit": None if limit is None else float32(limit), "up_shift": float32(up_shift)}
        attrs |= {"late_limit": True} if late_limit and limit is not None else {}
        inputs = (weights, *banks, *biases, *(factors if any(factors) else ()))
        return self._op("experts", *inputs, activation=activation, **attrs, weigh_input=weigh_input)


def _is_number(value: object) -> TypeGuard[float]:
    return not isinstance(value, TracedTensor) and isinstance(value, Real)
