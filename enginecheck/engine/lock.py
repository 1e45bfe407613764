"""A lock for a serving process: it is fair, and safe under exceptions, signal handlers and `fork`."""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_ALL: set["weakref.ref[FairLock]"] = set()


class FairLock:
    """Runs one thread's work at a time. `fork` takes the lock too, so that a child never inherits half a step."""

    def __init__(self) -> None:
        self._reset()
        _ALL.add(weakref.ref(self, _ALL.discard))

    def run(self, work: Callable[[], T]) -> T:
        """The result of `work`, once the threads that came earlier are done."""
        self.require_outside(sys._getframe(1))
        try:
            try:
                self._acquire()
                return work()
            finally:
                self._release()
        except BaseException:
            self._release()  # KeyboardInterrupt may have come during the first release
            raise

    def require_outside(self, frame: FrameType | None = None) -> None:
        """Raises RuntimeError if this thread is inside `run`, where it would wait for itself."""
        if self.entered(frame):
            raise RuntimeError("the engine cannot be used by a signal handler that has interrupted one of its steps")

    def entered(self, frame: FrameType | None = None) -> bool:
        """Whether this thread is inside `run`, as it may be in a signal handler.

        It reads the call stack, because an exception could leave a flag set.
        """
        frame = frame or sys._getframe()
        while frame and not (frame.f_code is FairLock.run.__code__ and frame.f_locals.get("self") is self):
            frame = frame.f_back
        return frame is not None

    def _reset(self) -> None:
        # An RLock knows its owner, so a thread can release it without knowing whether it got that far.
        self._running, self._next = threading.RLock(), threading.RLock()

    def _acquire(self) -> None:
        with self._next:  # held while waiting, so that a thread that has just released the lock cannot jump the queue
            self._running.acquire()

    def _release(self) -> None:
        for lock in (self._running, self._next):
            with suppress(RuntimeError):
                lock.release()


def _for_all(action: Callable[[FairLock], None]) -> Callable[[], None]:
    def hook() -> None:
        # In one order, so that two threads that fork at once do not wait for each other.
        for reference in sorted(_ALL, key=id):
            if (lock := reference()) and not lock.entered():
                action(lock)

    return hook


def _reset_all() -> None:
    for reference in list(_ALL):
        if lock := reference():
            lock._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_for_all(FairLock._acquire), after_in_parent=_for_all(FairLock._release), after_in_child=_reset_all
    )
