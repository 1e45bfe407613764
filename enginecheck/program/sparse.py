"""The ops of sparse and compressed attention, and of hyper-connections. `sparse_reference.py` defines each in NumPy.

They take one sequence, with no batch axes. What stands for a run of tokens has a row for each token, and the row of the
run's last token counts.
"""

from enginecheck.program.attributes import Mask, Rope, Routing, float32
from enginecheck.program.tensor import TracedTensor as Node


def select(q: Node, k: Node, weights: Node | None, top: int, ratio: int = 1) -> Node:
    """For each token, the `top` runs of `ratio` tokens so far by the sum over heads of weight * max(q·k, 0).

    They are numbers, best first and then -1. The earlier run wins a tie. Without `weights`, each is 1.
    """
    return q.tracer.node("select", q, k, weights, top=top, ratio=ratio)


def compress(x: Node, gates: Node, bias: Node, size: int) -> Node:
    """The mean of `x` over a token's run so far, in each column weighted by the softmax of `gates` plus `bias`.

    `bias` has a row for each token of a run. If `x` is twice `size` wide, its first half takes part in the next run.
    """
    return x.tracer.node("compress", x, gates, bias, size=size)


def run_mean(x: Node, ratio: int) -> Node:
    """The mean of `x` over a token's run of `ratio` so far."""
    return x.tracer.node("run_mean", x, ratio=ratio)


def offset_rope(x: Node, rope: Rope, offset: int) -> Node:
    """As `rope`, by position plus `offset`."""
    return x.tracer.node("offset_rope", x, rope=rope, offset=offset)


def sparse_attend(q: Node, k: Node, v: Node, picks: Node, scale: float, ratio: int) -> Node:
    """Causal grouped-query attention to the runs of `ratio` tokens that `select` picked, and to the unfinished one."""
    return q.tracer.node("sparse_attend", q, k, v, picks, scale=float32(scale), ratio=ratio)


def trailing_rope(x: Node, rope: Rope, offset: int = 0, inverse: bool = False) -> Node:
    """Rotate the last values of each head, in adjacent pairs, by position plus `offset`; or rotate them back."""
    return x.tracer.node("trailing_rope", x, rope=rope, offset=offset, inverse=inverse)


def compressed_attend(
    q: Node, kv: Node, entries: Node | None, picks: Node | None, sinks: Node, scale: float, mask: Mask, ratio: int = 1
) -> Node:
    """Attention over one head that is both key and value: `kv` under the mask, and the `entries` of the whole runs.

    Those are runs of `ratio` tokens. With `picks` from `select`, it sees no others.
    """
    return q.tracer.node(
        "compressed_attend", q, kv, entries, picks, sinks, scale=float32(scale), mask=mask, ratio=ratio
    )


def grouped_linear(x: Node, weight: Node) -> Node:
    """Each of the equal parts of a row through its own matrix of [groups, out, in]."""
    return x.tracer.node("grouped_linear", x, weight)


def route_by_table(logits: Node, routing: Routing, ids: Node, table: Node) -> Node:
    """As `route`, with the experts that a table of whole numbers lists for each id. One listed twice counts twice."""
    return logits.tracer.node("route", logits, None, None, ids, table, routing=routing)


def spread(x: Node, count: int) -> Node:
    """[tokens, size] as `count` equal streams: [tokens, count, size]."""
    return x.tracer.node("spread", x, count=count)


def collapse(streams: Node, gates: Node, eps: float) -> Node:
    """The sum of the streams, each times the sigmoid of its gate plus `eps`."""
    return streams.tracer.node("collapse", streams, gates, eps=float32(eps))


def mix_streams(streams: Node, y: Node, gates: Node, logits: Node, iterations: int, eps: float) -> Node:
    """Each new stream is `y` times twice the sigmoid of its gate, plus a mix of the old streams.

    The mix is a column of `logits`, as [streams, streams], after a softmax and Sinkhorn's normalisation.
    """
    return y.tracer.node("mix_streams", streams, y, gates, logits, iterations=iterations, eps=float32(eps))


def gated_mean(streams: Node, gates: Node) -> Node:
    """The mean of the streams, each value times the sigmoid of its own gate. The gates are [tokens, count * size]."""
    return streams.tracer.node("gated_mean", streams, gates)


def add_to_streams(streams: Node, y: Node, gates: Node) -> Node:
    """Each stream plus `y` times twice the sigmoid of its gate."""
    return y.tracer.node("add_to_streams", streams, y, gates)
