"""The tensors that no traced program reads: towers, draft heads, waived tensors and buffers, paired by name."""

import re
from collections import Counter
from typing import NamedTuple

from enginecheck.examine.examined import Examined
from enginecheck.refusals.comparison import Difference
from enginecheck.refusals.words import listed

# Versions of transformers save the same tensor with and without these.
_OPTIONAL = re.compile(r"(?:^|(?<=\.))(?:model|language_model|vision_model)\.")


class Outside(NamedTuple):
    """`pairs` are A's and B's names for one tensor, and `only` the names that each has alone."""

    pairs: list[tuple[str, str]]
    only: tuple[list[str], list[str]]


def pair_up(a: Examined, b: Examined, everything: bool = False) -> Outside:
    """Those outside the programs, or `everything`. The two containers' names cannot be paired."""
    first, second = (_names(each, everything) for each in (a, b))
    pairs = {}
    if a.checkpoint.container == b.checkpoint.container:
        ours, theirs = _by_short_name(first), _by_short_name(second)
        pairs = {ours[short]: theirs[short] for short in ours if short in theirs}
        pairs |= {name: name for name in sorted({*first} & {*second})}
    taken = set(pairs.values())
    only = [name for name in first if name not in pairs], [name for name in second if name not in taken]
    return Outside(list(pairs.items()), only)


def _names(examined: Examined, everything: bool) -> list[str]:
    graph = examined.traced.graph
    return [name for name in examined.traced.tensors if everything or not graph or name not in graph.weights]


def _by_short_name(names: list[str]) -> dict[str, str]:
    short = {name: _OPTIONAL.sub("", name) for name in names}
    counts = Counter(short.values())
    return {each: name for name, each in short.items() if counts[each] == 1}


def without_buffers(a: Examined, b: Examined, found: Outside) -> Outside:
    """Only those that belong to some part of a model."""
    buffers = a.traced.inert, b.traced.inert
    first, second = ([name for name in found.only[side] if name not in buffers[side]] for side in (0, 1))
    return Outside([pair for pair in found.pairs if pair[0] not in buffers[0]], (first, second))


def lacking(found: Outside) -> Difference | None:
    """What only one has. Where each has some, they may be the same tensors under other names."""
    if not any(found.only):
        return None
    a, b = (listed(names, 1) or "none" for names in found.only)
    keys = tuple(names[0] for names in found.only if names)
    return Difference("diff.tensors", "tensors that only one has", a, b, keys=keys, certain=not all(found.only))
