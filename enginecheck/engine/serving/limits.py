"""The limits within which the scheduler works, and what it reports of them."""

from numbers import Integral
from typing import NamedTuple

from enginecheck.refusals.sizes import parse_size

# With no limit on memory, requests may take one full context or LIVE_BYTES, whichever is more. The prefix cache then
# keeps CACHED_BYTES, or its latest entry alone.
LIVE_BYTES = 2 << 30
CACHED_BYTES = 1 << 30


class Busy(RuntimeError):
    """The request would have to wait, and the queue is full. Try again later."""


class Limits(NamedTuple):
    """See `Engine.set_limits`."""

    memory: int | None = None
    running: int = 32
    waiting: int = 256
    prefixes: int = 64


class Stats(NamedTuple):
    """The requests that share steps and that wait, and the bytes in their caches and in the prefix cache."""

    running: int
    waiting: int
    memory: int
    cached_memory: int


def checked_limits(memory: int | str | None, running: int, waiting: int, prefixes: int) -> Limits:
    for name, value, least in (("running", running, 1), ("waiting", waiting, 0), ("prefixes", prefixes, 0)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return Limits(None if memory is None else parse_size(memory), int(running), int(waiting), int(prefixes))
