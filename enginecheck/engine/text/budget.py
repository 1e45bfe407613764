"""What one rendering of a chat template may cost."""

import re
import time
from collections.abc import Iterable, Mapping, MappingView, Sized
from typing import Any, TypeVar

from enginecheck.engine.text.errors import TextError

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

# Filters and methods whose result or effort can be the product of their arguments' sizes.
_MULTIPLYING = frozenset(
    (
        *(
            "batch",
            "center",
            "expandtabs",
            "fromkeys",
            "indent",
            "join",
            "ljust",
            "lstrip",
            "replace",
            "rjust",
            "round",
        ),
        *("rstrip", "slice", "strip", "to_bytes", "tojson", "translate", "trim", "wordwrap", "zfill"),
    )
)
_FORMATTING = frozenset(("%", "format", "format_map"))
_QUADRATIC = frozenset(("encode", "pprint", "striptags", "sum", "urlize", "wordwrap"))


class Budget:
    """Limits that grow with the conversation, since honest templates copy it, some of them once for each message."""

    def __init__(self, messages: Sized) -> None:
        self._largest = self._work = 1 << 40
        self._deadline = time.thread_time() + SECONDS
        size = self.weigh(messages)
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
        self.spend(self.weigh(value))
        return value

    def weigh(self, value: object) -> int:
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
            if size + len(waiting) > self._largest:
                raise TextError("it makes a value that is far larger than the conversation")
        return size

    def foresee(self, operation: str, subject: Any, arguments: list[Any]) -> None:
        """Stop an operation that could pass the limits in one go, before it starts."""
        if operation == "*":
            for items, times in ((subject, *arguments), (*arguments, subject)):
                if isinstance(items, Sized) and isinstance(times, int):
                    self._afford(len(items) * times * (1 if isinstance(items, str) else _ITEM))
        elif operation == "**":
            if isinstance(subject, int) and isinstance(arguments[0], int) and abs(subject) > 1:
                self._afford(STEP * subject.bit_length() * arguments[0])
        elif operation in _FORMATTING:
            fields = _FORMAT_FIELD.findall(str(subject))
            # A width is a number in a field, or with `*` or a nested field, in an argument.
            nested = any("*" in field or field[1:].endswith("{") for field in fields)
            numbers = _NUMBER.findall(" ".join(fields) + (repr(arguments) if nested else ""))
            self._afford(len(fields) * (self.weigh(arguments) + sum(int(number[:20]) for number in numbers)))
        elif operation in _MULTIPLYING:
            self._afford(self._product(operation, subject, arguments))
        if operation in _QUADRATIC:
            self._afford(self.weigh(subject) ** 2 // STEP)

    def _product(self, operation: str, subject: Any, arguments: list[Any]) -> int:
        if operation == "round":
            return max((STEP * abs(each) for each in arguments if isinstance(each, int)), default=0)
        if operation == "replace" and len(arguments) >= 2 and not isinstance(subject, bytes):
            return str(subject).count(str(arguments[0])) * self.weigh(arguments[1])
        if operation == "join":
            counts = [len(each) for each in (subject, *arguments) if isinstance(each, Sized)]
            return counts[0] * max(counts[1:], default=0) * _ITEM if counts else 0
        most = max((each if isinstance(each, int) else self.weigh(each) for each in arguments), default=0)
        if operation == "fromkeys":
            return most * min(map(self.weigh, arguments), default=0)
        return self.weigh(subject) * most

    def _afford(self, work: int) -> None:
        if work > self._work:
            raise TextError("it does far more work than a conversation of this length needs")
