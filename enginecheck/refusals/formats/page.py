"""Lays out text for a terminal or a log. Words are never cut: one that is too long overruns the width."""

import re
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import combining, east_asian_width

from enginecheck.refusals.formats.escaping import without_commands
from enginecheck.refusals.words import visible

GAP = 2
_NARROWEST = 20  # a column that wraps gets at least this much
_WORD = re.compile(r"(?:`[^`]*`|(?<=\d) (?=[KMGT]iB|bytes)|[^ ])+")  # a code span, or a size, is one


class Span(NamedTuple):
    """Text, and its style by rich's name for it. With a `separator`, a line breaks only there."""

    text: str
    style: str = ""
    separator: str = ""


def phrases(parts: Sequence[str], style: str = "") -> Span:
    """The parts that are not empty, side by side. None of them is broken."""
    return Span(" · ".join(filter(None, parts)), style, " · ")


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
        columns = [_wrapped(span, width) for span, width in zip(spans, widths, strict=True)]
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
    return Span(visible(cell)) if isinstance(cell, str) else cell._replace(text=visible(cell.text))


def _wrapped(span: Span, width: int) -> list[str]:
    lines: list[str] = []
    between = span.separator or " "
    for piece in span.text.split(between) if span.separator and span.text else _words(span.text, width):
        if lines and length(lines[-1] + between + piece) <= width:
            lines[-1] += between + piece
        else:
            lines.append(piece)
    return lines


def _words(text: str, width: int) -> list[str]:
    """A code span stays on one line, so that it can be copied, unless no line holds it."""
    return [each for word in _WORD.findall(text) for each in ([word] if length(word) <= width else word.split(" "))]
