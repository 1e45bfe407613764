"""Names from a checkpoint, made short and harmless for a message."""

from collections.abc import Collection
from itertools import islice

from enginecheck.refusals.words import visible


def shown(text: object, most: int = 200) -> str:
    """`text` on one line, without control characters, and cut in the middle if it is long."""
    text = str(text)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[-most // 2 :]}"
    return visible(text)


def listed(names: Collection[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(shown, islice(names, most))) + more
