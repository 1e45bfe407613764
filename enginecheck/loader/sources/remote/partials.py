"""The folders of unfinished downloads. A live one is locked, and the system lets go of a killed process's locks."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_LOCKED, _PARTIAL = "locked-", ".partial"
_ABANDONED = 3600  # seconds without a write, for a folder whose writer took no lock


@contextmanager
def partial_folder(cache: str) -> Iterator[str]:
    """A folder in `cache` that `remove_abandoned` leaves alone for as long as it is in use."""
    with ExitStack() as stack:
        with _lock(cache, wait=True) as can_lock:  # so that nobody finds the new folder before it is locked
            folder = tempfile.mkdtemp(_PARTIAL, _LOCKED if can_lock else None, cache)
            stack.enter_context(_lock(folder))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def remove_abandoned(cache: str) -> None:
    """Remove what killed downloads have left."""
    with suppress(OSError), _lock(cache, wait=True):
        for name in os.listdir(cache):
            if name.endswith(_PARTIAL):
                with suppress(OSError), _lock(folder := os.path.join(cache, name)) as free:
                    if free if name.startswith(_LOCKED) else _idle(folder) > _ABANDONED:
                        shutil.rmtree(folder)


def _idle(folder: str) -> float:
    paths = [folder, *(os.path.join(folder, name) for name in os.listdir(folder))]
    return time.time() - max(map(os.path.getmtime, paths))


@contextmanager
def _lock(folder: str, wait: bool = False) -> Iterator[bool]:
    """False if another holds the lock, or the file system has none."""
    with ExitStack() as stack:
        locked = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                locked = True
        yield locked
