"""Fewer garbage collections while something is built that lives on: modules, a traced program, a vocabulary."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 200_000
"""Allocations between two collections. Python's own figure is 700."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Of nested or concurrent uses, only the first changes the setting, and puts it back."""
    usual = gc.get_threshold()
    if not 0 < usual[0] < RARELY:
        yield
        return
    try:
        gc.set_threshold(RARELY)
        yield
    finally:
        gc.set_threshold(*usual)
