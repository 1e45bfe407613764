"""Lays out text for a terminal or a log. Words are never cut: one that is too long overruns the width."""

from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import combining, east_asian_width

from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.words import visible

GAP = 2
_NARROWEST = 20  # a column that wraps gets at least this much


class Span(NamedTuple):
    """Text, and its style by rich's name for it."""

    text: str
    style: str = ""


Cell = str | Span


class Page:
    """Lines of spans. All that is added is escaped."""

    def __init__(self, width: int = 80) -> None:
        self.width = width
        self.lines: list[list[Span]] = []

    def __str__(self) -> str:
        return "".join("".join(span.text for span in line) + "\n" for line in self.lines)

    def blank(self) -> None:
        """An empty line, unless there is one already or the page is empty."""
        if self.lines and self.lines[-1]:
            self.lines.append([])

    def paragraph(self, text: Cell, indent: int = 0) -> None:
        """Wrapped text."""
        self.row([text], [], indent)

    def row(self, cells: Sequence[Cell], widths: Sequence[int], indent: int = 0) -> None:
        """Cells side by side, each wrapped to its width. The last takes the rest of the line, and `widths` omits it."""
        spans = [_span(cell) for cell in cells]
        widths = [*widths, max(self.width - indent - sum(widths) - GAP * len(widths), _NARROWEST)]
        columns = [_wrapped(span.text, width) for span, width in zip(spans, widths, strict=True)]
        for place in range(max(map(len, columns))):
            line, start, end = [], indent, 0
            for span, width, column in zip(spans, widths, columns, strict=True):
                if place < len(column):
                    space = max(start - end, GAP if end else 0)
                    line += [Span(" " * space), Span(without_commands(column[place]), span.style)]
                    end += space + length(column[place])
                start += width + GAP
            self.lines.append(line)

    def table(self, rows: Sequence[Sequence[Cell]], indent: int = 0) -> None:
        """Rows in columns as wide as their cells. The last column wraps."""
        widths = [widest(column) for column in zip(*rows, strict=True)][:-1]
        for row in rows:
            self.row(row, widths, indent)


def length(text: str) -> int:
    """The columns that text takes on a terminal."""
    if text.isascii():
        return len(text)
    return sum(0 if combining(char) else 2 if east_asian_width(char) in "WF" else 1 for char in text)


def widest(cells: Sequence[Cell]) -> int:
    """The width of a column in which none of these wraps."""
    return max((length(_span(cell).text) for cell in cells), default=0)


def _span(cell: Cell) -> Span:
    return Span(visible(cell)) if isinstance(cell, str) else Span(visible(cell.text), cell.style)


def _wrapped(text: str, width: int) -> list[str]:
    lines: list[str] = []
    for word in text.split(" ") if text else ():
        if lines and length(lines[-1]) + 1 + length(word) <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines
