"""A model in a forked child, for engines that abort on a checkpoint or never give their memory back.

Scripts load this file by its path, in the engine's Python. It imports no enginecheck.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from typing import Any

# An illegal instruction or a kill says something about the machine, and nothing about the checkpoint.
_ABORTS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGSEGV)
_BROKEN = (ChildProcessError, ConnectionError, ImportError, MemoryError, TimeoutError)
_ERROR_LINE = re.compile(r"error loading|GGML_ASSERT|GGML_ABORT|\.c(pp)?:\d+: |[Aa]ssertion|what\(\)|^ERROR:|failed to")


class Forked:
    """Calls `make(*arguments)` in a child, which keeps the result for `call`.

    Raises ChildProcessError if the engine is broken. Any other exception is the engine's objection to the checkpoint.
    """

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("fork")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._pipe, far = context.Pipe()
        self._child = context.Process(target=self._serve, args=(far, make, arguments))
        self._child.start()
        far.close()
        self._receive()

    def call(self, method: str, *arguments: Any) -> Any:
        """The result of a method of what `make` returned."""
        self._pipe.send((method, arguments))
        return self._receive()

    def close(self) -> None:
        """End the child. It may have ended already."""
        self._child.kill()
        self._child.join()
        self._pipe.close()
        self._log.close()

    def _serve(self, pipe: Any, make: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._pipe.close()
        for stream in (1, 2):
            os.dup2(self._log.fileno(), stream)
        try:
            made = make(*arguments)
            pipe.send((None, None))
            while True:
                method, arguments = pipe.recv()
                pipe.send((None, getattr(made, method)(*arguments)))
        except BaseException as error:
            silent = isinstance(error, SystemExit) or not str(error)
            said = self._error_lines() if silent else str(error)
            traceback.print_exc()
            sys.stderr.flush()
            kind = "RuntimeError" if isinstance(error, SystemExit) else type(error).__name__
            last = traceback.extract_tb(error.__traceback__)[-1].line  # a bare `assert` has no other message
            pipe.send((kind, (said or last, isinstance(error, _BROKEN))))

    def _receive(self) -> Any:
        try:
            kind, value = self._pipe.recv()
        except EOFError:
            self._child.join()
            status = self._child.exitcode or 0
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            kind, value = "RuntimeError", (f"{self._error_lines()} ({how})".strip(), -status not in (*_ABORTS, -1))
        if kind is None:
            return value
        print(self._output(), file=sys.stderr)
        self.close()
        message, broken = value
        raise ChildProcessError(f"{kind}: {message}") if broken else type(kind, (Exception,), {})(message)

    def _output(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), 1 << 16, max(0, size - (1 << 16))).decode(errors="replace")

    def _error_lines(self) -> str:
        """The first error that the engine printed. Those after it only say that its callers failed too."""
        return next((line.strip() for line in self._output().splitlines() if _ERROR_LINE.search(line)), "")
