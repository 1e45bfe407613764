"""The kernels that a backend provides, as records of calls. Each docstring is the kernel's definition.

A step works on some tokens at once, and a buffer has one row for each. A call's output is never one of its inputs.
"""

from dataclasses import dataclass
from typing import Literal

from enginecheck.engine.buffers import Buffer as Buffer
from enginecheck.engine.buffers import Cache as Cache
from enginecheck.engine.buffers import Floats as Floats
from enginecheck.engine.buffers import Indices as Indices
from enginecheck.engine.buffers import State as State
from enginecheck.engine.sparse_calls import SparseCall
from enginecheck.loader.stored import Stored

Activation = Literal[
    "silu",
    "gelu",
    "gelu_tanh",
    "relu",
    "relu2",
    "sigmoid",
    "softplus",
    "sqrt_softplus",
    "tanh",
    "softcap",
    "swish",
    "clamp",
]


@dataclass(eq=False, repr=False)
class Lookup:
    """out = table[ids]. `ids` has width 1."""

    out: Buffer
    ids: Buffer
    table: Stored


@dataclass(eq=False, repr=False)
class Product:
    """One result of a MatMul: out = x @ matrix.T + bias."""

    out: Buffer
    matrix: Stored
    bias: Floats | None = None


@dataclass(eq=False, repr=False)
class MatMul:
    """Several products of one input, so that a backend prepares `x` once. The matrices' formats may differ."""

    x: Buffer
    products: tuple[Product, ...]


@dataclass(eq=False, repr=False)
class BankMatMul:
    """out[t, j] = x[t, j] @ bank[e].T + bias[e], where e = ids[t, j], or e = j if `ids` is None.

    `out` is [tokens, picks, rows]. `x` is [tokens, picks, columns], or [tokens, 1, columns] to serve every pick. The
    bank's matrices have one shape; their formats may differ.
    """

    out: Buffer
    x: Buffer
    ids: Buffer | None
    bank: tuple[Stored, ...]
    bias: Floats | None = None


@dataclass(eq=False, repr=False)
class Normalize:
    """For each run of `size` values: subtract their mean if `centered`, and divide by sqrt(mean(x²) + eps).

    Then out = that * gain + bias. Both are as wide as a whole row.
    """

    out: Buffer
    x: Buffer
    size: int
    eps: float
    centered: bool
    gain: Floats | None
    bias: Floats | None


@dataclass(eq=False, repr=False)
class Activate:
    """out = f(x) * times.

    gelu is the exact form, relu2 is max(x, 0)², softcap is a * tanh(x / a), swish is x * sigmoid(a * x), and clamp is
    min(max(x, a), b), where a bound may be infinite.
    """

    out: Buffer
    x: Buffer
    function: Activation
    a: float = 0.0
    b: float = 0.0
    times: Buffer | None = None


@dataclass(eq=False, repr=False)
class Xielu:
    """out = beta * x + (positive * x² if x > 0, else negative * (expm1(min(x, eps)) - x))."""

    out: Buffer
    x: Buffer
    positive: float
    negative: float
    beta: float
    eps: float


@dataclass(eq=False, repr=False)
class RoundInt8:
    """out = round(x * s) / s, where s = 127 / max(the row's largest magnitude, 1e-5). Halves round to even."""

    out: Buffer
    x: Buffer


@dataclass(eq=False, repr=False)
class Combine:
    """out = x + y or x * y. If `y` is narrower, each of its values serves x.width / y.width consecutive ones."""

    out: Buffer
    x: Buffer
    y: Buffer
    op: Literal["add", "mul"]


@dataclass(eq=False, repr=False)
class Affine:
    """out = x * scale + shift. Both are as wide as a whole row."""

    out: Buffer
    x: Buffer
    scale: Floats | None
    shift: Floats | None


@dataclass(eq=False, repr=False)
class Gather:
    """out = concatenate(sources, axis=1)[:, index]. There are one or two sources."""

    out: Buffer
    sources: tuple[Buffer, ...]
    index: Indices


@dataclass(eq=False, repr=False)
class Rotate:
    """Rotate the first table.width values of each head of `size` values, and copy the rest.

    A row of `table` holds n cosines, then n sines. Pair i is (2i, 2i + 1) if `adjacent`, else (i, i + n), and (a, b)
    becomes (a cos - b sin, b cos + a sin).
    """

    out: Buffer
    x: Buffer
    table: Buffer
    size: int
    adjacent: bool


@dataclass(eq=False, repr=False)
class Attend:
    """Append `k` and `v` to the cache, then attend over it. Both are None where an earlier call filled this cache.

    Query head h reads cache head h // (heads / cache.heads). A query at position p sees the positions j <= p with
    p - j < window and j // chunk == p // chunk (0 turns either off). Its score is s = scale * q·k, then
    softcap * tanh(s / softcap) unless that is 0, then s + slopes[h] * (j - p). sinks[h] is one more score in the
    softmax, with a value of zero.

    If it is not `causal`, a query also sees later positions up to its segment's last, with j - p < window and in its
    own chunk, and a slope's term is -slopes[h] * |j - p|.

    With `buckets`, b = buckets[reach + j - p], where j - p is clamped to ±reach. The score then gains bias[b, h], and
    [h, b] of the query's row of `query_bias` and of the key's row of `key_bias`. The last needs a whole sequence.

    A row of `span` holds a first and a last position. The query then sees j only from the first, and up to the last in
    place of p. They lie around p and within the segment's end, and neither falls from one row of a segment to the next.
    In `cross` attention they are 0 and the last position that is filled, whatever p is.
    """

    out: Buffer
    q: Buffer
    k: Buffer | None
    v: Buffer | None
    cache: Cache
    heads: int
    scale: float
    window: int = 0
    chunk: int = 0
    softcap: float = 0.0
    sinks: Floats | None = None
    slopes: Floats | None = None
    causal: bool = True
    span: Buffer | None = None
    buckets: Indices | None = None
    reach: int = 0
    bias: Floats | None = None
    query_bias: Buffer | None = None
    key_bias: Buffer | None = None
    cross: bool = False


@dataclass(eq=False, repr=False)
class Convolve:
    """out[t, c] = bias[c] + sum over i of taps[i, c] * x[t - (n - 1) + i, c], for n taps.

    `taps` is [n, width]. The state is the n - 1 rows before this step's, oldest first.
    """

    out: Buffer
    x: Buffer
    taps: Floats
    bias: Floats | None
    state: State


@dataclass(eq=False, repr=False)
class DeltaRule:
    """The gated delta rule. `q` and `k` have `key_heads` heads; `v`, `decay` and `beta` have beta.width.

    Value head h reads key head h // (beta.width / key_heads), and its state S is [key size, value size]. For each
    token: S *= exp(decay); S += outer(k, beta * (v - k @ S)); out = q @ S. A head of `decay` is one value, or one
    for each row of S.
    """

    out: Buffer
    q: Buffer
    k: Buffer
    v: Buffer
    decay: Buffer
    beta: Buffer
    key_heads: int
    state: State


@dataclass(eq=False, repr=False)
class Scan:
    """The selective scan. `x`, `dt`, `a` and `d` have dt.width heads; `b` and `c` have `groups`.

    Head h reads group h // (dt.width / groups), and its state S is [head size, group size]. For each token:
    S = S * exp(dt * a) + outer(dt * x, b); out = S @ c + d * x. A head of `a` is one value, or if `by_column`, one
    for each column of S.
    """

    out: Buffer
    x: Buffer
    dt: Buffer
    b: Buffer
    c: Buffer
    a: Floats
    d: Floats
    groups: int
    state: State
    by_column: bool = False


@dataclass(eq=False, repr=False)
class Softmax:
    """The softmax of each row."""

    out: Buffer
    x: Buffer


@dataclass(eq=False, repr=False)
class Route:
    """out = the ids of each row's out.width highest values of scores + bias, highest first; the lower id wins a tie.

    With `groups` > 1, a row is cut into that many runs, a run is rated by the sum of its `group_top` highest values,
    and only the `keep` best runs take part.
    """

    out: Buffer
    scores: Buffer
    bias: Floats | None
    groups: int = 1
    keep: int = 1
    group_top: int = 1


@dataclass(eq=False, repr=False)
class Pick:
    """out[t, j] = x[t, ids[t, j]], divided by the sum over j plus `eps` if `normalize`."""

    out: Buffer
    x: Buffer
    ids: Buffer
    normalize: bool
    eps: float = 0.0


@dataclass(eq=False, repr=False)
class SparseMix:
    """out[t, j] = the share of p = x[t, ids[t, j]] in a softmax of the values near it, without those of earlier ids.

    A value v is near unless (p - v) / max(|v|, p) > `reach`. `ids` are as Route gives them.
    """

    out: Buffer
    x: Buffer
    ids: Buffer
    reach: float


@dataclass(eq=False, repr=False)
class Mix:
    """out[t] = the sum over j of weights[t, j] * x[t, j], where `x` is [tokens, picks, out.width]. None is all ones."""

    out: Buffer
    x: Buffer
    weights: Buffer | None


@dataclass(eq=False, repr=False)
class KeepRows:
    """Copy the rows whose logits the step asks for. Later calls work on those alone, and none of them has a state."""

    out: Buffer
    x: Buffer


Call = (
    Lookup
    | MatMul
    | BankMatMul
    | Normalize
    | Activate
    | Xielu
    | RoundInt8
    | Combine
    | Affine
    | Gather
    | Rotate
    | Attend
    | Convolve
    | DeltaRule
    | Scan
    | Softmax
    | Route
    | Pick
    | SparseMix
    | Mix
    | KeepRows
    | SparseCall
)


@dataclass(eq=False, repr=False)
class Routine:
    """The calls of one step, in order. Slot i is [tokens, widths[i]] of four-byte values."""

    calls: tuple[Call, ...]
    widths: tuple[int, ...]
    caches: tuple[Cache, ...]
    states: tuple[State, ...]
    tokens: int  # the most that one step takes
    precision: str = "exact"  # or "fast", which lets a backend round activations and caches to 16 bits or fewer
