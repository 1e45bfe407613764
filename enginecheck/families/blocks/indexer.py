"""What the sparse indexers of several families share."""

from enginecheck.families.builder import Builder
from enginecheck.program import TracedTensor
from enginecheck.program.sparse import select

_FEW_HEADS = 16  # published models have 32 or more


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
