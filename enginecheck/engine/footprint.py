"""The memory that the backends take beside the weights. It imports no NumPy, so that a check can ask."""

from collections.abc import Iterable

PANEL = 16  # the native backend pads a head's values to a multiple of this
SCRATCH_BYTES = 16 << 20  # decoded weights, prepared inputs and attention scores


def position_bytes(caches: Iterable[tuple[int, int, int]], half: bool = False) -> int:
    """What one position of a session takes, for caches given as (heads, key size, value size).

    `half` is a float16 cache, which the native backend keeps if it multiplies by a matrix in a ggml block format.
    """
    values = sum(heads * (key_size + -(-value_size // PANEL) * PANEL) for heads, key_size, value_size in caches)
    return values * (2 if half else 4)


def working_bytes(widths: Iterable[int], tokens: int) -> int:
    """What a step of `tokens` rows takes at most, for buffers of these widths."""
    return 4 * tokens * sum(widths) + SCRATCH_BYTES


def step_tokens(context: int) -> int:
    """The most tokens in one step. A longer input goes through in several."""
    return min(256, max(context, 16))
