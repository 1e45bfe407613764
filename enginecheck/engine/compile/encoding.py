"""The ops that only encoders have, as calls of the same kernels as the others."""

from typing import Any

import numpy as np

from enginecheck.engine import calls
from enginecheck.engine.calls import Buffer, Cache
from enginecheck.engine.compile.emitter import Emitter, row
from enginecheck.loader.formats.blocks import Blocks
from enginecheck.program import TracedTensor as Node
from enginecheck.program.positional import bucket_table


def relative_options(e: Emitter, attention: Node) -> dict[str, Any]:
    """The fields of an Attend call for an `attend` op's relative positions."""
    q, k, _, _, bias, keys, queries = attention.inputs
    if queries and not e.whole:
        raise ValueError("disentangled attention needs every key's row, and so cannot be decoded with a cache")

    def by_bucket(x: Node, table: Node | None) -> Buffer | None:
        """[tokens, heads, buckets]: each head of `x` times that head of each bucket's row."""
        if table is None:
            return None
        heads = np.ascontiguousarray(e.views.computed(table).swapaxes(0, 1) * attention.attrs["scale"])
        bank = tuple(Blocks("F32", head.view(np.uint8), x.size()) for head in heads)
        return e.call(calls.BankMatMul, len(bank) * table.size(0), e.values[x], None, bank)

    buckets = bucket_table(attention.attrs["buckets"])
    terms = {"bias": e.views.optional(bias), "query_bias": by_bucket(q, keys), "key_bias": by_bucket(k, queries)}
    return {"buckets": buckets, "reach": len(buckets) // 2, **terms}


def unit_length(e: Emitter, node: Node) -> Buffer:
    """An RMSNorm whose gain undoes the mean."""
    size = node.size()
    return e.call(
        calls.Normalize, size, e.values[node.inputs[0]], size, 1e-24 / size, False, row(size**-0.5, size), None
    )


def neighbours(e: Emitter, node: Node) -> Buffer:
    """Attention whose bias lets head i see only neighbour i. Past an end, the head sees only its sink."""
    x, count = e.values[node.inputs[0]], node.attrs["count"]
    q, k = (e.affine(e.gather(x, np.zeros(heads, int)), 0.0) for heads in (count, 1))
    cache = e.caches.setdefault(node, Cache(len(e.caches), 1, 1, x.width))
    options = {"causal": False, "window": count // 2 + 1, "sinks": row(-100.0, count), "reach": count // 2}
    options |= {"buckets": np.arange(count, dtype=np.int32), "bias": (np.eye(count, dtype=np.float32) - 1) * 1e4}
    heads = e.call(calls.Attend, count * x.width, q, k, x, cache, count, 1.0, **options)
    return e.gather(heads, np.arange(heads.width).reshape(count, -1).T.ravel())
