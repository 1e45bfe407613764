"""The memory that the backends take beside the weights. It imports no NumPy, so that a check can ask."""

from collections.abc import Iterable

SCRATCH_BYTES = 16 << 20  # decoded weights, prepared inputs and attention scores


def position_bytes(caches: Iterable[tuple[int, int, int]]) -> int:
    """What one position of a session takes, for caches given as (heads, key size, value size), in float32."""
    return 4 * sum(heads * (key_size + value_size) for heads, key_size, value_size in caches)


def working_bytes(widths: Iterable[int], tokens: int) -> int:
    """What a step of `tokens` rows takes at most, for buffers of these widths."""
    return 4 * tokens * sum(widths) + SCRATCH_BYTES
