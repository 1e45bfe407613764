"""Amounts of memory, as people write them."""

import re

_UNITS = {"": 1, "b": 1} | {
    f"{letter}{ending}": base ** (power + 1)
    for power, letter in enumerate("kmgt")
    for ending, base in (("b", 1000), ("ib", 1024), ("i", 1024), ("", 1024))
}


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as "24GiB", "1.5 GB" or "512M". A bare letter is the binary unit."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d{1,20})?) ?([a-z]*)", str(size).strip().lower())
    if not found or found[2] not in _UNITS or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise ValueError(f"{size!r} is no size: give bytes, or a number with a unit, such as 24GiB or 500MB")
    return count


def in_bytes(count: int) -> str:
    """A size in the largest binary unit that it reaches."""
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:,.{2 if power else 0}f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
