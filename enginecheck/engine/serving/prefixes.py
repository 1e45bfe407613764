"""The prefix cache: the memories of earlier requests, which a new one forks as far as their tokens agree."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from enginecheck.engine.backends.base import SessionMemory

Keys = NDArray[np.int64]
"""A row for each position. Two caches are the same as far as their rows are, short of a picture that sees ahead."""


class Prefix(NamedTuple):
    """A memory, and the keys of its positions."""

    keys: Keys
    memory: SessionMemory


def common(a: Keys, b: Keys) -> int:
    """The number of first rows that are equal."""
    length = min(len(a), len(b))
    differing = (a[:length] != b[:length]).ravel()
    return int(differing.argmax()) // a.shape[1] if differing.any() else length


class PrefixCache:
    """Evicts what was used least lately. A `recurrent` model's prefix serves only whole, as its states cannot rewind.
    Any other serves back to its memory's `earliest`.

    Only the scheduler's steps use it, but any thread may read `size`.
    """

    def __init__(self, recurrent: bool) -> None:
        self._recurrent = recurrent
        self._entries: list[Prefix] = []  # the latest last
        self.size = 0  # in bytes, with a shared page counted once

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, keys: Keys, others: Iterable[Prefix] = ()) -> tuple[Prefix | None, int, int]:
        """The best of the entries and `others`, the positions that it serves, and the most that any has in common."""
        best, served, shared = None, 0, 0
        for prefix in (*others, *self._entries):
            shared = max(shared, length := common(keys, prefix.keys))
            if length >= max(served, prefix.memory.earliest, 1) and (length == len(prefix.keys) or not self._recurrent):
                best, served = prefix, length
        return best, served, shared

    def touch(self, used: Prefix) -> None:
        """Make an entry the last to be evicted."""
        self._entries.sort(key=lambda each: each is used)

    def add(self, new: Prefix) -> None:
        """Keep a memory that no step will write again, in place of the entries that it makes needless."""
        kept = []
        for old in self._entries:
            length = common(old.keys, new.keys) if len(old.keys) == len(new.keys) or not self._recurrent else 0
            if length == len(new.keys) and old.memory.earliest <= new.memory.earliest:
                self.touch(old)
                return
            if length < len(old.keys) or old.memory.earliest < new.memory.earliest:
                kept.append(old)
        self._keep([*kept, new])

    def shrink(self, size: int, count: int, least: int = 0) -> None:
        """Evict down to so many bytes and entries, but keep the latest `least`."""
        while len(self._entries) > least and (self.size > size or len(self._entries) > count):
            self._keep(self._entries[1:])

    def clear(self) -> None:
        self._keep([])

    def _keep(self, entries: list[Prefix]) -> None:
        blocks: dict[int, int] = {}
        for entry in entries:
            blocks |= entry.memory.blocks()
        self._entries, self.size = entries, sum(blocks.values())
