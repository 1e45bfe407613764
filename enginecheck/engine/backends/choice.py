"""Chooses a backend by name."""

import sys
from importlib.util import find_spec

from enginecheck.engine.backends.base import Backend
from enginecheck.engine.backends.native import library
from enginecheck.engine.backends.native.backend import NativeBackend
from enginecheck.engine.backends.native.cores import usable_cores
from enginecheck.engine.backends.numpy.backend import NumpyBackend
from enginecheck.engine.calls import Routine
from enginecheck.refusals import Refused

NAMES = ("auto", "numpy", "native", "cuda")
MOST_THREADS = 1024


def native_missing() -> str | None:
    """Why there is no native library, or None if there is one."""
    loaded = library.load()
    return loaded if isinstance(loaded, str) else None


def create(name: str, routine: Routine, threads: int | None) -> Backend:
    """A backend for `routine`. "auto" is the first of cuda, native and numpy that can run it.

    `threads` of None is a thread for each usable core.
    """
    if name not in NAMES:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join(NAMES)}")
    if threads is not None and (type(threads) is not int or not 1 <= threads <= MOST_THREADS):
        raise ValueError(f"threads must be a whole number from 1 to {MOST_THREADS}, not {threads!r}")
    # Without CuPy, "auto" imports none of the cuda backend.
    if name != "cuda" and not (name == "auto" and (sys.modules.get("cupy") or find_spec("cupy"))):
        return _on_cpu(name, routine, threads)
    from enginecheck.engine.backends.cuda.device import Unusable
    from enginecheck.engine.backends.cuda.selftest import tested_backend

    try:
        return tested_backend(routine)
    except (Unusable, Refused, MemoryError) as error:
        if name == "cuda":
            raise
        reason = str(error.refusals[0].message if isinstance(error, Refused) else error)
    backend = _on_cpu(name, routine, threads)
    backend.detail += f"; not on a GPU: {reason.splitlines()[0] if reason else 'out of memory'}"
    return backend


def _on_cpu(name: str, routine: Routine, threads: int | None) -> Backend:
    if name != "numpy":
        loaded = library.load()
        if not isinstance(loaded, str):
            return NativeBackend(loaded, routine, threads or usable_cores())
        if name == "native":
            raise RuntimeError(f"the native backend is not available: {loaded}")
    return NumpyBackend(routine)
