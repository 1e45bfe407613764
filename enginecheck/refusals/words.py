"""Pieces of text that every layer's messages use."""

from collections.abc import Callable, Collection
from itertools import islice
from typing import Any


def visible(text: str, keep: str = "") -> str:
    """`text` with a backslash escape for each control, format or surrogate character that is not in `keep`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str = "tensor") -> str:
    """Such as "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shown(text: object, most: int = 200) -> str:
    """`text` on one line, without control characters, and cut in the middle if it is long."""
    text = str(text)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-most // 2 :]}"
    return visible(text)


def and_more(text: str, count: int, what: str = "") -> str:
    """`text` with how many were left out, if any: "a, b and 3 more tensors", or without a text "and 3 more"."""
    return f"{text} and {count:,} more {what}".strip() if count > 0 else text


def listed(names: Collection[Any], most: int = 5, name: Callable[[Any], str] = shown) -> str:
    """The first few names, and how many more there are."""
    return and_more(", ".join(map(name, islice(names, most))), len(names) - most)
