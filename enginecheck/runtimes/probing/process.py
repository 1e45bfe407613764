"""An engine in a process group of its own, which ends with the probe however that ends."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from enginecheck.runtimes.probing.runner import TOLERANCES, Runner

_OFFLINE = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
_LAST_LINES, _LAST_BYTES = 12, 3000
_MOST_OUTPUT = 1 << 28


class EngineError(RuntimeError):
    """The engine is absent, crashed, hung or gave no logits. The message has its last lines and how to install it."""

    code = "probe.engine"


class EngineAnswer(NamedTuple):
    """What an engine made of one checkpoint: logits, or the `error` with which it would not "load" or "run" it."""

    version: str
    device: str
    precision: str
    logits: NDArray[np.float32] | None = None  # for the last so many ids
    decoded: NDArray[np.float32] | None = None  # likewise, from cached decoding
    stage: str | None = None
    error: str | None = None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder. While it is there, SIGTERM and SIGHUP unwind the stack as Ctrl-C does."""
    in_main = threading.current_thread() is threading.main_thread()
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if in_main and signal.getsignal(each) == signal.SIG_DFL]
    for each in fatal:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="probe-") as folder:
            yield Path(folder)
    finally:
        for each in fatal:
            signal.signal(each, signal.SIG_DFL)


class EngineProcess:
    """Starts at once, so that the engine imports while a twin is written. `timeout` is in seconds, for each answer."""

    def __init__(
        self,
        runner: Runner,
        scratch: Path,
        python: str | None = None,
        timeout: float = 300,
        options: Mapping[str, object] | None = None,
    ) -> None:
        self.runner, self._timeout, self._jobs = runner, timeout, 0
        self._folder = Path(tempfile.mkdtemp(prefix="", dir=scratch))
        self._log = self._folder / "output.txt"
        settings = json.dumps({**(options or {}), "scratch": str(self._folder)})
        command = [python or sys.executable, str(Path(__file__).with_name("worker.py")), str(runner.script), settings]
        environment = {**os.environ, **_OFFLINE, "TMPDIR": str(self._folder), **runner.environment}
        with self._log.open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    command, 0, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, start_new_session=True
                )
            except OSError as error:
                self.fail(f"cannot be started with {command[0]}: {error.strerror}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._signal(signal.SIGTERM)  # a server may have workers in other groups to end
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2)
        finally:
            self._signal(signal.SIGKILL)
            self._process.communicate()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group of zombies
            os.killpg(self._process.pid, number)

    def ask(self, **job: object) -> dict[str, Any]:
        """The worker's answer to one job. An empty job only waits until the engine has started. Raises EngineError."""
        self._jobs += 1
        answer = self._folder / f"{self._jobs}.json"
        line = json.dumps({**job, "answer": answer}, default=os.path.abspath).encode() + b"\n"
        threading.Thread(target=self._send, args=(line,), daemon=True).start()  # a hung engine reads nothing
        self._wait_for(answer)
        return dict(json.loads(answer.read_bytes()))

    def run(
        self, checkpoint: str | os.PathLike[str], ids: Sequence[int], prefix: int, context: int = 0, task: str = ""
    ) -> EngineAnswer:
        """The engine's logits for `ids`, in one pass and with ids[prefix:] decoded singly. Raises EngineError.

        With an encoder's `task`, they are its output, and ids[prefix:] the second text of a pair.
        """
        logits = self._folder / "logits.npz"
        ids, length = list(map(int, ids)), max(context, len(ids))
        facts = self.ask(checkpoint=Path(checkpoint), ids=ids, prefix=prefix, length=length, logits=logits, task=task)
        version, device, precision = (str(facts.get(key, "")) for key in ("version", "device", "precision"))
        found = EngineAnswer(version, device, precision)
        if "error" in facts:
            return found._replace(stage=facts["stage"], error=facts["error"])
        if found.precision not in (known := {**TOLERANCES, **self.runner.tolerances}):
            self.fail(f"gave the precision {found.precision!r}, which is none of {', '.join(known)}")
        with np.load(logits) as arrays:
            found = found._replace(logits=arrays.get("logits"), decoded=arrays.get("decoded"))
        for rows in (found.logits, *(() if found.decoded is None else (found.decoded,))):
            if rows is None or rows.ndim != 2 or not 0 < len(rows) <= len(ids):
                self.fail(f"gave logits of the shape {[] if rows is None else list(rows.shape)} for {len(ids)} ids")
        return found

    def _send(self, line: bytes) -> None:
        with suppress(OSError, ValueError):  # it has ended, which `_wait_for` reports
            while line and self._process.stdin:
                line = line[self._process.stdin.write(line) :]

    def _wait_for(self, answer: Path) -> None:
        deadline = time.monotonic() + self._timeout
        while not answer.exists():
            if (status := self._process.poll()) is not None:
                how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
                self.fail(f"gave no logits: its runner {how}")
            if time.monotonic() > deadline:
                self.fail(f"gave no logits within {self._timeout:g} s (--timeout)")
            if self._log.stat().st_size > _MOST_OUTPUT:
                self.fail("printed without end")
            time.sleep(0.01)

    def fail(self, what: str) -> NoReturn:
        """Raise EngineError."""
        with self._log.open("rb") as log:
            log.seek(max(0, self._log.stat().st_size - _LAST_BYTES))
            lines = log.read(_LAST_BYTES).decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        last = "".join(f"\n  {line}" for line in lines)
        said = f". Its last lines:{last}\n" if lines else ". "
        raise EngineError(f"{self.runner.name} {what}{said}{self.runner.install}") from None
