"""The kernels of sparse and compressed attention, hyper-connections and hash routing, defined as in calls.py."""

from dataclasses import dataclass

from enginecheck.engine.buffers import Buffer, Cache, Floats, Indices, State


@dataclass(eq=False, repr=False)
class Select:
    """Append `k` to the cache, which has one head and no values. Then out = the best entries so far, best first.

    An entry's score is the sum over the weights.width heads of weights[h] * max(q[h]·k, 0). The lower entry wins a tie,
    NaN ranks lowest, and -1 fills the places that are left.
    """

    out: Buffer
    q: Buffer
    weights: Buffer
    k: Buffer
    cache: Cache


@dataclass(eq=False, repr=False)
class SparseAttend:
    """Append `entries` to `cache` and `recent` to `recent_cache`, then attend over some of both. Either may be None.

    A row has each cache head's key, then its value. With a value size of 0, the value is the start of the key. The two
    caches have the same heads and sizes, and their layout is not that of Attend.

    A query sees the last `window` entries of `recent_cache`, and all of `cache` so far. With `picks`, it sees there
    only the runs of `group` entries that those name, and the run that is not yet whole. A pick of -1 names none.
    Heads, `scale` and `sinks` are as in Attend.
    """

    out: Buffer
    q: Buffer
    heads: int
    scale: float
    entries: Buffer | None
    cache: Cache | None
    picks: Buffer | None = None
    group: int = 1
    recent: Buffer | None = None
    recent_cache: Cache | None = None
    window: int = 0
    sinks: Floats | None = None


@dataclass(eq=False, repr=False)
class Compress:
    """In each column, out = the mean of x over the run of `ratio` positions so far, weighted by softmax(gates + bias).

    `bias` is [ratio, x.width], by the position in the run. If `x` is twice as wide as `out`, its second half is that of
    a position's own run, and its first half takes part in the next one.

    The state is [x.width / out.width, 3, out.width]: the highest gate, the sum of the weights, and the weighted sum.
    """

    out: Buffer
    x: Buffer
    gates: Buffer
    bias: Floats
    ratio: int
    state: State


@dataclass(eq=False, repr=False)
class Sinkhorn:
    """Make each row, seen as [size, size], nearly doubly stochastic.

    Take the softmax of each of its rows, add `eps`, and divide each column by its sum plus `eps`. Then,
    `iterations` - 1 times, divide the rows likewise and the columns again.
    """

    out: Buffer
    x: Buffer
    size: int
    iterations: int
    eps: float


@dataclass(eq=False, repr=False)
class MixStreams:
    """out[j] = gates[j] * y + the sum over i of weights[i, j] * x[i], where `x` is [gates.width, y.width]."""

    out: Buffer
    x: Buffer
    weights: Buffer
    y: Buffer
    gates: Buffer


@dataclass(eq=False, repr=False)
class LookupIds:
    """out = table[ids], in integers. `ids` has width 1, and lies within the table."""

    out: Buffer
    ids: Buffer
    table: Indices


SparseCall = Select | SparseAttend | Compress | Sinkhorn | MixStreams | LookupIds
