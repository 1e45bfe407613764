"""The merge loop that BPE and SentencePiece share.

The BPE of the `tokenizers` package is not exact for GGUF vocabularies: it merges across a byte that has no token,
rejects a merge whose result is no token, and cannot give SentencePiece's equal scores an equal rank.
"""

import heapq
from collections.abc import Callable


def merge(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Join neighbours, from single characters on: the pair of the lowest rank first, and of equals the leftmost."""
    size = len(word)
    # Parts are known by where they start. One that was joined to the part before it ends at 0.
    end_of = list(range(1, size + 1))
    start_before = list(range(-1, size))
    queue: list[tuple[float, int, int, int]] = []

    def offer(start: int, middle: int) -> None:
        if start >= 0 and middle < size:
            end = end_of[middle]
            order = rank(word[start:middle], word[middle:end])
            if order is not None:
                heapq.heappush(queue, (order, start, middle, end))

    for start in range(size - 1):
        offer(start, start + 1)
    while queue:
        _, start, middle, end = heapq.heappop(queue)
        if end_of[start] == middle and end_of[middle] == end:
            end_of[start], end_of[middle], start_before[end] = end, 0, start
            offer(start_before[start], start)
            offer(start, end)
    return [word[start:end] for start, end in enumerate(end_of) if end]
