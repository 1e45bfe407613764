"""What the engine asks of a backend."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from enginecheck.engine.calls import Buffer

Keep = Literal["all", "last", "none"]
"""The rows that pass KeepRows: every token's, each segment's last, or none."""


class Memory(Protocol):
    """One session's caches and states, laid out as the backend likes. A cache takes memory only as it fills."""


class Segment(NamedTuple):
    """`count` consecutive rows of a step, which continue one session from position `start`."""

    memory: Memory
    start: int
    count: int  # type: ignore[assignment]


class Backend(Protocol):
    """Runs one Routine, which it is given on construction. The engine lets one thread in at a time."""

    name: str

    def array(self, buffer: Buffer) -> NDArray[Any]:
        """The buffer as [routine.tokens, width]: inputs are written to it before a step, and results read after."""

    def memory(self) -> Memory:
        """Empty caches and states for a new session."""

    def step(self, segments: Sequence[Segment], keep: Keep) -> None:
        """Run the calls once over the segments' rows, laid end to end. No two segments share a Memory."""

    def close(self) -> None:
        """End the backend's threads and drop its buffers and weights."""
