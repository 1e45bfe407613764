"""The memory that the backends take beside the weights. It imports no NumPy, so that a check can ask."""

from collections.abc import Collection, Iterable
from itertools import starmap

from enginecheck.lowering.caches import CacheShape
from enginecheck.program import Graph

PANEL = 32  # the native backend pads a head's values to a multiple of this, the widest of its panels
PACKED_TOKENS = 512  # an encoder packs sequences into steps of this many tokens, unless one alone is longer
PACKED_SEQUENCES = 64  # and of at most this many, since each takes a cache
TAIL_ROWS = 64  # the rows in a step of an encoder's head
PAGE = 256  # the positions in a page of the native backend's cache, as in csrc/machine.h
REWIND = 32  # the positions by which a sliding cache can always go back


def position_bytes(caches: Iterable[tuple[int, ...]], half: bool = False) -> int:
    """What one position of a session takes, for caches given as the fields of a CacheShape.

    `half` is a float16 cache, which the native backend keeps if it multiplies by a matrix in a ggml block format.
    """
    shapes = starmap(CacheShape, caches)
    values = sum(-(-heads * (key + -(-value // PANEL) * PANEL) // ratio) for heads, key, value, ratio in shapes)
    return values * (2 if half else 4)


def sliding_positions(window: int, step: int, page: int = PAGE) -> int:
    """The most that a sliding cache holds: the pages that REWIND positions, a window and a step can lie in."""
    return (-(-(REWIND + window + step - 2) // page) + 1) * page


def row_bytes(widths: Collection[int], rounded: bool) -> int:
    """What each token of a step takes, for buffers of these widths.

    A product keeps a copy of its input, in which 32 values take 48 bytes if they are `rounded` to int8.
    """
    return 4 * sum(widths) + max(widths, default=0) * (48 if rounded else 128) // 32


def step_tokens(context: int) -> int:
    """The most tokens in one step. A longer input goes through in several."""
    return min(256, max(context, 16))


def native_step_tokens(graph: Graph) -> int:
    """Shorter steps take less memory, and cost the native backend next to nothing. Experts divide the tokens up."""
    return 192 if any(node.op == "experts" for node in graph) else 128
