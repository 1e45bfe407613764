"""Writes to the standard streams and to files, in any encoding, and survives a closed pipe."""

import os
import sys
from contextlib import suppress
from typing import TextIO

from enginecheck.refusals.addresses import without_secrets_in
from enginecheck.refusals.formats.page import Page, Span

_MIN_COLUMNS = 40
_ASCII = {"✓": "+", "✗": "x", "·": "-", "–": "-", "×": "x", "…": "...", "→": "->", "█": "#"}


class OutputError(Exception):
    """The output could not be written."""


def is_terminal(error: bool = False) -> bool:
    """Whether standard output, or standard error, is a terminal."""
    stream = _stream(error)
    return bool(stream and stream.isatty())


def width(error: bool = False, in_pipe: int = 80) -> int:
    """The columns to fill: COLUMNS if it is set, else the terminal's up to 120, else `in_pipe`."""
    with suppress(ValueError):
        if (columns := int(os.environ.get("COLUMNS", ""))) > 0:
            return max(columns, _MIN_COLUMNS)
    with suppress(OSError, ValueError):
        if stream := _stream(error):
            return min(max(os.get_terminal_size(stream.fileno()).columns or 80, _MIN_COLUMNS), 120)
    return in_pipe


def write(text: str, error: bool = False, encoding: str | None = None) -> bool:
    """Write and flush, in the stream's encoding unless one is given. False means a closed pipe."""
    stream = _stream(error)
    if stream is None:
        return False
    try:
        stream.flush()
        data = memoryview(text.encode(encoding or stream.encoding, "backslashreplace"))
        while data:  # an unbuffered stream may take only a part
            data = data[stream.buffer.write(data) or 0 :]
        stream.buffer.flush()
    except OSError as fault:
        # Otherwise Python would flush again at exit, fail and change the exit code.
        with suppress(OSError, ValueError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if error or isinstance(fault, BrokenPipeError):
            return False
        raise OutputError(f"cannot write to standard output: {fault.strerror}") from None
    return True


def show(page: Page, error: bool = False) -> None:
    """Print a page, in colour on a terminal, and with ASCII for the marks that the encoding lacks."""
    stream = _stream(error)
    if stream is None:
        return
    while page.lines and not page.lines[-1]:
        page.lines.pop()
    text = _coloured(page, stream) if stream.isatty() else str(page)
    lacking = {ord(mark): plain for mark, plain in _ASCII.items() if not mark.encode(stream.encoding, "ignore")}
    write(text.translate(lacking), error)


def complain(message: str, label: str = "error") -> None:
    """Print an error or a note on standard error."""
    show_message(f"enginecheck: {label}: {message}", style="red" if label == "error" else "yellow")


def show_message(*lines: str, style: str = "") -> None:
    """Print on standard error, without the secrets of URLs. In a log a line stays whole, unless COLUMNS is set."""
    page = Page(width(error=True, in_pipe=sys.maxsize))
    for line in lines:
        if line:
            page.paragraph(Span(without_secrets_in(line), style), len(line) - len(line.lstrip(" ")))
        else:
            page.blank()
    show(page, error=True)


def save(path: str, text: str, replace: bool = True) -> None:
    """Write a file in UTF-8. If that fails, the file that was there stays."""
    from enginecheck.cli.saving import write_file

    for error in (False, True):
        if _is_standard(path, error):  # reopening it would overwrite what was already printed
            write(text, error, "utf-8")
            return
    try:
        write_file(path, text.encode(errors="backslashreplace"), replace)
    except FileExistsError:
        raise OutputError(f"{path} exists; --force replaces it") from None
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None


def is_stream(path: str) -> bool:
    """Whether writes to a path append, as to a pipe or a device, and so replace nothing."""
    return (os.path.exists(path) and not os.path.isfile(path)) or _is_standard(path, False) or _is_standard(path, True)


def _is_standard(path: str, error: bool) -> bool:
    """Whether a path, such as /dev/stdout, is the file behind standard output, or standard error."""
    with suppress(OSError, ValueError):
        if stream := _stream(error):
            return os.path.samestat(os.stat(path), os.fstat(stream.fileno()))
    return False


def _stream(error: bool) -> TextIO | None:
    return sys.stderr if error else sys.stdout


def _coloured(page: Page, stream: TextIO) -> str:
    from rich.console import Console
    from rich.text import Text

    console = Console(file=stream, soft_wrap=True)
    with console.capture() as capture:
        console.print(
            Text("\n").join(Text.assemble(*((span.text, span.style) for span in line)) for line in page.lines)
        )
    return capture.get()
