"""What the sparse indexers of several families share."""

from enginecheck.families.builder import Builder
from enginecheck.program import TracedTensor
from enginecheck.program.sparse import select

_FEW_HEADS = 16  # published models have 32 or more
_ROTATED = 64  # llama.cpp turns queries and keys by a Hadamard matrix of at least this size, which keeps their scores

GGUF_KEYS = {
    "index_n_heads": "attention.indexer.head_count",
    "index_head_dim": "attention.indexer.key_length",
    "index_topk": "attention.indexer.top_k",
}


def sizes(m: Builder) -> tuple[int, int, int]:
    """How many keys it picks, its heads, and their size."""
    top, count, size = map(m.config.size, ("index_topk", "index_n_heads", "index_head_dim"))
    if m.gguf and (size < _ROTATED or size.bit_count() > 1):
        raise m.config.invalid("index_head_dim", f"a power of two from {_ROTATED}")
    return top, count, size


def picks(
    m: Builder, q: TracedTensor, k: TracedTensor, weights: TracedTensor | None, top: int, ratio: int = 1
) -> TracedTensor:
    """`select`. The references scale its scores by positive factors, which change no ranking.

    A key scores exactly 0 if ReLU cuts off every head, and the references break such ties in no fixed way.
    """
    count, dense = q.size(-2), (top + 1) * ratio - 1
    key, code = (
        ("index_n_heads", "attention.sparse-indexer") if weights else ("indexer_n_heads", "attention.run-indexer")
    )
    if count == 1:
        what = f"an indexer of one head, which ties half of all keys; it is idle with a --context of at most {dense}"
        m.refuse(code, what, key, N=dense)
    elif count < _FEW_HEADS and "ties" not in m.memo:
        m.memo["ties"] = message = f"an indexer of {count} heads often ties keys at a score of 0; the earlier key wins"
        m.findings.note("config.indexer-ties", message, m.config.path(key))
    return select(q, k, weights, top, ratio)
