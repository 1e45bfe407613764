"""Where `--jobs` and `--scheduler` run the checks."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from enginecheck.cli.common import UsageError
from enginecheck.cli.output import complain

if TYPE_CHECKING:
    from concurrent.futures import Executor

CONNECT_SECONDS = 10.0


@contextmanager
def threads(jobs: int) -> Iterator["Executor | None"]:
    """A thread pool, or None for one job. Network reads and NumPy's scans release the GIL."""
    if jobs == 1:
        yield None
        return
    from concurrent.futures import ThreadPoolExecutor

    pool = ThreadPoolExecutor(jobs, "enginecheck-job")
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def dask(address: str) -> Iterator["Executor"]:
    """The workers of a running Dask scheduler."""
    try:
        distributed = import_module("distributed")
    except ImportError:
        raise UsageError("--scheduler needs Dask: pip install 'enginecheck[dask]'") from None
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client:
        if not client.nthreads():
            complain(f"the scheduler at {address} has no workers yet; waiting for one", "note")
        yield client.get_executor(pure=False)  # a file may have changed since the same task last ran
