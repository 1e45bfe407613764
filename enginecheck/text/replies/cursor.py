"""Reading a text that is still being written. Each read is a generator that yields until enough text has come."""

import json
from collections.abc import Callable, Generator
from typing import Any, TypeVar

_T = TypeVar("_T")

Reading = Generator[None, None, _T]

_JSON = json.JSONDecoder(strict=False)  # models write raw line ends in strings


class MalformedCall(ValueError):
    """The text is not the tool call that it began as."""


class ReplyCursor:
    """A place in `text`, to which the owner appends until it sets `ended`."""

    def __init__(self) -> None:
        self.text, self.at, self.ended = "", 0, False

    def sees(self, marker: str) -> Reading[bool]:
        """Whether the marker comes next, after any white space."""
        while len(rest := self.text[self.at :].lstrip()) < len(marker) and marker.startswith(rest) and not self.ended:
            yield
        return rest.startswith(marker)

    def skip(self, marker: str) -> Reading[bool]:
        """Move past the marker if it comes next."""
        if found := (yield from self.sees(marker)):
            self.at = self.text.index(marker, self.at) + len(marker)
        return found

    def expect(self, marker: str) -> Reading[None]:
        """Move past a marker that must come next."""
        if not (yield from self.skip(marker)):
            raise MalformedCall(marker)

    def skip_blanks(self) -> Reading[None]:
        """Move past white space."""
        while not (rest := self.text[self.at :].lstrip()) and not self.ended:
            yield
        self.at = len(self.text) - len(rest)

    def copy_until(self, marker: str, write: Callable[[str], object]) -> Reading[bool]:
        """Pass on text as it comes, and stop at the white space before the marker or the end. True at the marker."""
        while True:
            rest = self.text[self.at :]
            found = (end := rest.find(marker)) >= 0
            if not found:  # hold back what may be the start of the marker
                starts = range(max(len(rest) - len(marker), 0), len(rest) + 1)
                end = len(rest) if self.ended else next(at for at in starts if marker.startswith(rest[at:]))
            write(settled := rest[:end].rstrip())
            self.at += len(settled)
            if found or self.ended:
                return found
            yield

    def copy_rest(self, write: Callable[[str], object]) -> Reading[None]:
        """Pass on all text as it comes."""
        while True:
            write(self.text[self.at :])
            self.at = len(self.text)
            if self.ended:
                return
            yield

    def take_until(self, marker: str) -> Reading[str]:
        """The text before a marker that must come. The cursor moves past both."""
        while (end := self.text.find(marker, self.at)) < 0:
            if self.ended:
                raise MalformedCall(marker)
            yield
        taken, self.at = self.text[self.at : end], end + len(marker)
        return taken

    def take_json(self, bracket: str) -> Reading[Any]:
        """The object or array that must come next, and opens with `bracket`."""
        yield from self.expect(bracket)
        start = self.at - 1
        while True:
            try:
                value, self.at = _JSON.raw_decode(self.text, start)
                return value
            except (ValueError, RecursionError) as error:
                if self.ended:
                    raise MalformedCall(str(error)) from None
            tried = len(self.text)
            while not self.ended and not {"}", "]"} & set(self.text[tried:]):
                tried = len(self.text)
                yield
