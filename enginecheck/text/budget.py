"""What one rendering of a chat template may cost."""

import re
import string
import time
from collections.abc import Iterable, Mapping, MappingView, Sized
from contextlib import suppress
from typing import Any, TypeVar

from enginecheck.text.errors import TextError

_T = TypeVar("_T")

SECONDS = 5.0
LARGEST_VALUE = 1 << 20
WORK = 1 << 25
STEP = 256
"""The work of one turn of a loop or one call. Making a value is as much work as it has characters."""

_LONGEST_INTEGER = 4096
_ITEM = 8
_NUMBER = re.compile(r"\d+")
_FORMAT_FIELD = re.compile(r"%(?:\([^%]*\))?[-+ #.*\d]*|\{[^{}]*\{?")
_FORMAT_WITH_ARGUMENTS = re.compile(r"[^\d{}]*(\{\w*\}|\d{0,3})(\.(\{\w*\}|\d{1,3}))?[^\d{}]*")

# Filters and methods whose result or effort can be the product of their arguments' sizes. |join is the filter.
_PRODUCTS = (
    "batch center expandtabs fromkeys groupby indent join |join ljust lstrip replace rfind rindex rjust round"
    " rpartition rsplit rstrip slice sort strip to_bytes tojson translate trim urlize wordwrap zfill"
)
_MULTIPLYING = frozenset(_PRODUCTS.split())
_FORMATTING = frozenset(("%", "format", "format_map"))
_QUADRATIC = frozenset(("decode", "encode", "pprint", "striptags", "sum", "urlize", "wordwrap"))
# These hash their arguments' items, and a template can choose numbers whose hashes collide.
_HASHING = frozenset(
    ("-", "dict", "difference", "fromkeys", "intersection", "isdisjoint", "issubset", "symmetric_difference", "union")
)


class Budget:
    """Limits that grow with the conversation, since honest templates copy it, some of them once for each message."""

    def __init__(self, messages: Sized) -> None:
        self._largest = self._work = 1 << 40
        self._deadline = time.thread_time() + SECONDS
        size = self.size_of(messages)
        self._largest = LARGEST_VALUE + 8 * size
        self._work = WORK + (size + STEP * len(messages)) * (64 + 8 * len(messages))

    def spend(self, work: int) -> None:
        """Count work that was done."""
        self._afford(work)
        self._work -= work
        if time.thread_time() > self._deadline:
            raise TextError(f"it runs for more than {SECONDS:g} seconds")

    def made(self, value: _T) -> _T:
        """Count a value that the template made or wrote."""
        self.spend(self.size_of(value))
        return value

    def size_of(self, value: object) -> int:
        """About how long the value is when written out. What it holds twice counts twice."""
        size, waiting = 0, [value]
        while waiting:
            each = waiting.pop()
            size += _ITEM
            if isinstance(each, str | bytes):
                size += len(each)
            elif isinstance(each, int):
                size += each.bit_length() // 3 if each.bit_length() <= _LONGEST_INTEGER else self._largest
            elif isinstance(each, Mapping):
                waiting += [*each, *each.values()]
            elif isinstance(each, list | tuple | set | MappingView) and isinstance(each, Iterable):
                waiting += each
            elif isinstance(each, range):
                size += len(each) * (max(each.start.bit_length(), each.stop.bit_length()) // 3)
            elif not isinstance(each, float | None):  # a macro's name and a method's subject are in its repr
                size += len(repr(each))
            if size + len(waiting) > self._largest:
                raise TextError("it makes a value that is far larger than the conversation")
        return size

    def require_affordable(self, operation: str, subject: Any, arguments: list[Any]) -> None:
        """Stop an operation that could pass the limits in one go, before it starts."""
        if operation == "*":
            for items, times in ((subject, *arguments), (*arguments, subject)):
                if isinstance(items, Sized) and isinstance(times, int):
                    self._afford(len(items) * times * (1 if isinstance(items, str) else _ITEM))
        elif operation == "**":
            if isinstance(subject, int) and isinstance(arguments[0], int) and abs(subject) > 1:
                self._afford(STEP * subject.bit_length() * arguments[0])
        elif operation == "strftime_now":  # a field has a width, and Python tries buffers 256 times the format's size
            self._afford(4 * STEP * max(map(self.size_of, arguments), default=0))
        elif operation in _FORMATTING and (operation != "%" or isinstance(subject, str | bytes)):
            if operation != "%" and _builds_a_width(subject):
                self._afford(self._work + 1)
            fields = _FORMAT_FIELD.findall(str(subject))
            # A width is a number in a field, or with `*` or a nested field, in an argument.
            nested = any("*" in field or field[1:].endswith("{") for field in fields)
            numbers = _NUMBER.findall(" ".join(fields) + (repr(arguments) if nested else ""))
            self._afford(len(fields) * (self.size_of(arguments) + sum(int(number[:20]) for number in numbers)))
        elif operation in _MULTIPLYING:
            self._afford(self._product(operation, subject, arguments))
        if operation in _QUADRATIC:
            self._afford(self.size_of(subject) ** 2 // STEP)
        if operation in _HASHING:
            self._afford(sum(len(each) for each in (subject, *arguments) if isinstance(each, Sized)) ** 2)

    def _product(self, operation: str, subject: Any, arguments: list[Any]) -> int:
        if operation == "round":
            return max((STEP * abs(each) for each in arguments if isinstance(each, int)), default=0)
        if operation == "replace" and len(arguments) >= 2 and not isinstance(subject, bytes):
            return str(subject).count(str(arguments[0])) * self.size_of(arguments[1])
        if operation == "|join":
            return (len(subject) if isinstance(subject, Sized) else 0) * max(map(self.size_of, arguments), default=0)
        if operation == "join":
            counts = [len(each) for each in (subject, *arguments) if isinstance(each, Sized)]
            return counts[0] * max(counts[1:], default=0) * _ITEM if counts else 0
        most = max((each if isinstance(each, int) else self.size_of(each) for each in arguments), default=0)
        if operation == "fromkeys":
            return most * min(map(self.size_of, arguments), default=0)
        if operation in ("rfind", "rindex", "rpartition", "rsplit"):  # a search from the right is naive
            return self.size_of(subject) * most // _ITEM**2
        size = self.size_of(subject)
        # Each item counts as _ITEM characters, so that the product covers an indent that is repeated so often.
        return size * most * (1 + _depth(subject) // _ITEM if operation == "tojson" else 1)

    def _afford(self, work: int) -> None:
        if work > self._work:
            raise TextError("it does far more work than a conversation of this length needs")


def _builds_a_width(subject: object) -> bool:
    """Whether a `str.format` field puts its width together from pieces, so that no one number shows it."""
    specs = []
    with suppress(ValueError):  # the fields before a stray brace are still formatted
        for _, _, spec, _ in string.Formatter().parse(str(subject)):
            specs += [spec] if spec and "{" in spec else []
    return not all(map(_FORMAT_WITH_ARGUMENTS.fullmatch, specs))


def _depth(value: object) -> int:
    """How often `tojson` repeats its indent on one line, at most."""
    depth, level = 0, [value]
    while level := [
        item
        for each in level
        if isinstance(each, dict | list | tuple)
        for item in (each.values() if isinstance(each, dict) else each)
    ]:
        depth += 1
    return depth
