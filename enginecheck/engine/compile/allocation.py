"""Lets buffers share memory, so that a step's working set is a few buffers and not one for each call."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from enginecheck.engine.calls import Buffer, Call, Product


def allocate(
    calls: Sequence[Call], pinned: Sequence[Buffer]
) -> tuple[tuple[Call, ...], tuple[int, ...], dict[Buffer, Buffer]]:
    """The calls on shared slots, each slot's width, and where each buffer went. A pinned buffer shares with none."""
    used = [list(_buffers(call)) for call in calls]
    last = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    last |= dict.fromkeys(pinned, len(calls))
    widths = [buffer.width for buffer in pinned]
    placed = {buffer: Buffer(slot, buffer.width, buffer.integer) for slot, buffer in enumerate(pinned)}
    free: dict[int, list[int]] = defaultdict(list)
    for index, buffers in enumerate(used):
        for buffer in buffers:
            if buffer not in placed:
                if not free[buffer.width]:
                    free[buffer.width].append(len(widths))
                    widths.append(buffer.width)
                placed[buffer] = Buffer(free[buffer.width].pop(), buffer.width, buffer.integer)
        for buffer in dict.fromkeys(buffers):
            if last[buffer] == index:
                free[buffer.width].append(placed[buffer].slot)
    return tuple(_moved(call, placed) for call in calls), tuple(widths), placed


def _nested(value: object) -> bool:
    return isinstance(value, tuple) and isinstance(value[0], Buffer | Product)


def _buffers(record: Call | Product | Buffer) -> Iterator[Buffer]:
    if isinstance(record, Buffer):
        yield record
        return
    for value in vars(record).values():
        for each in value if _nested(value) else [value] if isinstance(value, Buffer) else ():
            yield from _buffers(each)


def _moved(value: Any, placed: Mapping[Buffer, Buffer]) -> Any:
    if isinstance(value, Buffer):
        return placed[value]
    if _nested(value):
        return tuple(_moved(each, placed) for each in value)
    if isinstance(value, Call | Product):
        return type(value)(*(_moved(each, placed) for each in vars(value).values()))
    return value
