"""Stored tables whose values follow from the config. The reference computes with them, so they are held to it."""

import struct
from collections.abc import Callable
from itertools import accumulate
from math import isclose, prod
from operator import mul
from typing import NamedTuple

from enginecheck.families.builder import Builder
from enginecheck.loader import Checkpoint, TensorInfo
from enginecheck.refusals import CheckpointError, UnreadTensor

_WHOLE = 4096  # tables of up to this many values are compared whole
_SAMPLES, _SAMPLE = 4, 256


class Derived(NamedTuple):
    """A table's shape, and its value at an index for each axis."""

    shape: tuple[int, ...]
    value: Callable[..., float]


def derived_tables(m: Builder) -> dict[str, Derived]:
    """Those that the family has declared, by name. Any of them may be absent."""
    tables: dict[str, Derived] = m.memo.setdefault(Derived, {})
    return tables


def unread(m: Builder, names: list[str], checkpoint: Checkpoint) -> list[UnreadTensor]:
    """A refusal for each of these tensors that the program does not read, but for the derived tables that agree."""
    tables = derived_tables(m)
    stored = [name for name in names if name in tables]
    faults = checkpoint.folder.each(lambda name: _disagreement(checkpoint, m.tensors[name], tables[name]), stored)
    found = [UnreadTensor(name, detail=why) for name, why in zip(stored, faults, strict=True) if why]
    return [UnreadTensor(name) for name in names if name not in tables] + found


def _disagreement(checkpoint: Checkpoint, info: TensorInfo, table: Derived) -> str:
    """Why the stored table cannot stand for the derived one, or nothing. A large one is sampled."""
    if info.shape != table.shape:
        return f"the config implies a table of {list(table.shape)}"
    if info.format != "F32":
        return f"it is rounded to {info.format}, and transformers computes the exact table if it is absent"
    count = prod(table.shape)
    size = count if count <= _WHOLE else _SAMPLE
    strides = [count // each for each in accumulate(table.shape, mul)]
    for start in sorted({(count - size) * index // (_SAMPLES - 1) for index in range(_SAMPLES)}):
        try:
            data = checkpoint.folder.read_range(checkpoint.files[info.file], info.offset + 4 * start, 4 * size)
        except CheckpointError:
            return "its values could not be read, to compare them with the config"
        for at, (value,) in enumerate(struct.iter_unpack("<f", data), start):
            place = (at // stride % length for stride, length in zip(strides, table.shape, strict=True))
            if not isclose(value, table.value(*place), rel_tol=2e-5, abs_tol=1e-6):
                return "its values are not those that the config implies"
    return ""
