"""Shows long work on standard error: bars on a terminal, and a line now and then in a log."""

import sys
import threading
from contextlib import suppress
from typing import Self

from enginecheck.cli.output import is_terminal, write
from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.words import visible

# Seconds before anything is shown, so that quick work never imports rich, and between updates.
TERMINAL_PACE = 0.3, 0.1
LOG_PACE = 2.0, 10.0


class Meter:
    """A `Progress` for the library. It only records; a thread of its own draws, so silent work is shown too."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._work: dict[str, tuple[int, int]] = {}
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __call__(self, what: str, done: int, total: int) -> None:
        self._work[what] = done, total

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _unfinished(self) -> list[tuple[str, int, int | None]]:
        work: list[tuple[str, int, int | None]] = [
            (visible(what), done, total) for what, (done, total) in self._work.copy().items() if done < total
        ]
        return work or [(self._title, 0, None)]

    def _watch(self) -> None:
        delay, pause = TERMINAL_PACE if is_terminal(error=True) else LOG_PACE
        if not self._ended.wait(delay):
            with suppress(OSError):  # the terminal may go away
                (self._draw if is_terminal(error=True) else self._log)(pause)

    def _log(self, pause: float) -> None:
        while True:
            for what, done, total in self._unfinished():
                write(without_commands(f"{what}: {done / total:.0%}\n" if total else f"{what}...\n"), error=True)
            if self._ended.wait(pause):
                return

    def _draw(self, pause: float) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        console = Console(file=sys.stderr)
        with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            while True:
                table = Table.grid(padding=(0, 1))
                for what, done, total in self._unfinished():
                    share = f"{done / total:.0%}" if total else ""
                    table.add_row(Text(what), ProgressBar(total, done, width=30), share)
                live.update(table, refresh=True)
                if self._ended.wait(pause):
                    return
