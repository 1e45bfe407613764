"""What decoders and encoders share: a backend that runs one thread's step at a time, until it is closed."""

from collections.abc import Callable
from functools import partial

from enginecheck.engine.backends.base import Backend
from enginecheck.engine.lock import FairLock, T
from enginecheck.program.task import Task


class Executor:
    """A compiled model on its backend. `context` is the most tokens in one input."""

    def __init__(self, task: Task, context: int, backend: Backend) -> None:
        self.task, self.context = task, context
        self._backend: Backend | None = backend
        self._lock = FairLock()

    @property
    def backend(self) -> Backend:
        """Raises RuntimeError once it is closed."""
        if (backend := self._backend) is None:  # read once, since `close` may come at any moment
            raise RuntimeError("the engine is closed")
        return backend

    def locked(self, work: Callable[[Backend], T]) -> T:
        """Run `work` on the backend, while no other thread does."""

        def run() -> T:
            backend = self.backend
            try:
                return work(backend)
            finally:
                if self._backend is None:  # `close` came meanwhile
                    self._release(backend)

        return self._lock.run(run)

    def require_outside_step(self) -> None:
        """Call it before waiting for another thread's step, which could not begin while this thread is in one."""
        self._lock.require_outside()

    def close(self) -> None:
        """Close the backend, once a step that is under way has ended."""
        backend, self._backend = self._backend, None
        # In a signal handler, the step under way is this thread's own, and closes the backend when it ends.
        if not self._lock.entered():
            self._lock.run(partial(self._release, backend))

    def _release(self, backend: Backend | None) -> None:
        """Free what the model holds. It runs under the lock, and may run more than once."""
        if backend:
            backend.close()
