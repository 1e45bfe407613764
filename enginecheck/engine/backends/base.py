"""What the engine asks of a backend."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import call
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from enginecheck.engine.calls import Buffer, Cache, Routine

Keep = Literal["all", "last", "none"]
"""The rows that pass KeepRows: every token's, each segment's last, or none."""


class SessionMemory(Protocol):
    """One session's caches and states, laid out as the backend likes. A cache takes memory only as it fills."""

    length: (
        int  # the positions that it holds. With no states, it may be set back into its last step until it is forked.
    )

    @property
    def earliest(self) -> int:
        """The least length at which it can be forked. It is 0 until sliding caches have dropped old positions."""

    def blocks(self) -> dict[int, int]:
        """The bytes in each of its allocations, by an identity that is the same in every memory that shares it."""


def crossed(routine: Routine) -> tuple[Cache, ...]:
    """All the caches of a routine that has cross-attention's among them, and else none."""
    return routine.caches if any(cache.cross for cache in routine.caches) else ()


def fits(memory: SessionMemory, layout: Any) -> bool:
    """Whether a backend with this layout made the memory, or the one with which it shares its `crossed` caches."""
    own: Any = getattr(memory, "layout", None)
    return own is layout or (type(own) is type(layout) and bool(layout.crossed) and own.crossed == layout.crossed)


class Segment(NamedTuple):
    """`count` consecutive rows of a step, which continue one session from position `start`."""

    memory: SessionMemory
    start: int
    count: int  # type: ignore[assignment]


Action = Callable[[], object]


def assignment(memory: SessionMemory, name: str, value: object) -> Action:
    """Setting an attribute, as an action for `commit`."""
    return partial(setattr, memory, name, value)


def commit(segments: Sequence[Segment], actions: Iterable[Action]) -> None:
    """Run the actions that change the segments' states, and set their lengths, with no KeyboardInterrupt in between.

    Python handles signals only between bytecodes. The actions are C functions, and `map` calls them from C.
    """
    lengths = (assignment(memory, "length", start + count) for memory, start, count in segments)
    list(map(call, [*actions, *lengths]))


class Backend(Protocol):
    """Runs one Routine, which it is given on construction. The engine lets one thread in at a time."""

    name: str
    detail: str  # such as "AVX2, 2 threads"
    fallbacks: tuple[str, ...]  # the weight formats that it hands to NumPy
    batch_invariant: bool  # whether a token's results are the same to the bit, whatever else is in its step

    def array(self, buffer: Buffer) -> NDArray[Any]:
        """The buffer as [routine.tokens, width]: inputs are written to it before a step, and results read after."""

    def memory(self) -> SessionMemory:
        """Empty caches and states for a new session."""

    def fork(self, memory: SessionMemory, length: int) -> SessionMemory:
        """A new memory with the first positions of another, and with its states, which fit only its whole length.

        `length` is at least the other's `earliest`. The two may share full pages, since a step writes only beyond its
        memory's length.
        """

    def memory_bytes(self, length: int) -> int:
        """The most that a session's memory takes up to this length."""

    def step(self, segments: Sequence[Segment], keep: Keep) -> None:
        """Run the calls once over the segments' rows, laid end to end. No two segments share a SessionMemory.

        Each memory's states and length change together, in `commit`. Until then, a step changes only cache positions
        beyond that length, so that one that is cut short by any exception has done nothing but raise `earliest`.
        """

    def close(self) -> None:
        """End the backend's threads and drop its buffers and weights."""
