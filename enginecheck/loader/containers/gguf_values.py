"""The values in a GGUF header, read from a window that grows only as far as the header does."""

import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

from enginecheck.loader import limits
from enginecheck.loader.faults import Damaged, truncated
from enginecheck.loader.sources.folders import FileStart, Folder
from enginecheck.refusals.words import shown

REMEDY = "Download or convert it again."

_STRING, _ARRAY = 8, 9
_NUMBERS = {
    0: ("u8", "B"),
    1: ("i8", "b"),
    2: ("u16", "H"),
    3: ("i16", "h"),
    4: ("u32", "I"),
    5: ("i32", "i"),
    6: ("f32", "f"),
    7: ("bool", "?"),
    10: ("u64", "Q"),
    11: ("i64", "q"),
    12: ("f64", "d"),
}
_SHORT = 1024  # an array with a value for each layer is a plain list
_EAGER = 1 << 20  # but only so many values in a file, since a list is up to 40 times the size of its bytes
_RAW = "surrogateescape"
_length_at = struct.Struct("<Q").unpack_from


class LazyArray(Sequence[Any]):
    """An array that keeps its bytes, and decodes them when an item is first wanted."""

    def __init__(self, count: int, decode: Callable[[], list[Any]]) -> None:
        self._count = count
        self._decode = decode

    @cached_property
    def _items(self) -> list[Any]:
        return self._decode()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | LazyArray) and len(other) == self._count and list(other) == self._items

    def __repr__(self) -> str:
        return f"<array of {self._count:,}>"


def _numbers(data: bytes, code: str, count: int) -> list[Any]:
    return list(struct.unpack(f"<{count}{code}", data))


def _strings(data: bytes, count: int) -> list[str]:
    """Some vocabularies hold bytes that are not UTF-8, and llama.cpp takes them as they are."""
    end, length_at = 0, _length_at
    return [data[end + 8 : (end := end + 8 + length_at(data, end)[0])].decode("utf-8", _RAW) for _ in range(count)]


class Cursor:
    """Reads a header front to back."""

    def __init__(self, folder: Folder, head: FileStart) -> None:
        self._folder = folder
        self._head = head
        self._data = bytearray(head.data)
        self._strings = 0
        self._eager = 0
        self.position = 0

    def expect(self, size: int, what: str) -> None:
        """Fail at once if a count or a length asks for more than there can be."""
        end, actual = self.position + size, self._head.size
        if end > limits.GGUF_HEADER:
            raise Damaged(
                f"is damaged: {what} would take its header to {end:,} bytes, over the limit of "
                f"{limits.GGUF_HEADER:,}; the file has {actual:,}. {REMEDY}",
                code="source.limit",
            )
        if end > actual:
            raise truncated(end, actual, at_least=True)

    def _reach(self, size: int, what: str) -> None:
        have, end = len(self._data), self.position + size
        if end > have:
            self.expect(size, what)
            # Each read may be a round trip, so few large ones; but never much more than the header.
            ahead = min(max(2 * have, limits.MIB), have + 8 * limits.MIB, self._head.size)
            self._data += self._folder.read_range(self._head.name, have, max(end, ahead) - have)

    def _since(self, start: int) -> bytes:
        with memoryview(self._data) as view:
            return bytes(view[start : self.position])

    def checksum(self) -> int:
        """The CRC-32 of all that has been read."""
        with memoryview(self._data) as view:
            return zlib.crc32(view[: self.position])

    def take(self, size: int, what: str) -> bytes:
        """The next bytes."""
        self._reach(size, what)
        self.position += size
        return self._since(self.position - size)

    def unpack(self, codes: str) -> tuple[Any, ...]:
        """The next numbers, by their `struct` codes."""
        size = struct.calcsize(f"<{codes}")
        self._reach(size, "a field")
        self.position += size
        return struct.unpack_from(f"<{codes}", self._data, self.position - size)

    def string(self) -> bytes:
        """The next string."""
        (length,) = self.unpack("Q")
        return self.take(length, f"a string length of {length:,}")

    def value(self, key: str) -> tuple[Any, str]:
        """The next value, and the name of its type."""
        (kind,) = self.unpack("I")
        if kind == _STRING:
            return self.string().decode(errors="replace"), "str"
        if kind != _ARRAY:
            name, code = _number_type(kind, key)
            return self.unpack(code)[0], name
        kind, count = self.unpack("IQ")
        what = f"the array length of {count:,} in {shown(key)}"
        if kind == _STRING:
            return LazyArray(count, partial(_strings, self._step_over(count, what), count)), "array[str]"
        name, code = _number_type(kind, key)
        decode = partial(_numbers, self.take(count * struct.calcsize(f"<{code}"), what), code, count)
        if count > _SHORT or self._eager > _EAGER:
            return LazyArray(count, decode), f"array[{name}]"
        self._eager += count
        return decode(), f"array[{name}]"

    def _step_over(self, count: int, what: str) -> bytes:
        """The bytes of `count` strings. This loop is most of the time that opening a real file takes."""
        self.expect(8 * count, what)
        self._strings += count
        if self._strings > limits.STRINGS:
            raise Damaged(
                f"is damaged: {what} is over the limit of {limits.STRINGS:,} strings. {REMEDY}", code="source.limit"
            )
        start = position = self.position
        data, length_at, done = self._data, _length_at, 0
        while done < count:
            try:
                for done in range(done, count):  # noqa: B007, B020 - after a fault, `done` says where to go on
                    position += length_at(data, position)[0] + 8
                break
            except (struct.error, OverflowError):
                self._reach(position - start + 8, "a string length")
        return self.take(position - start, "a string length")


def _number_type(kind: int, key: str) -> tuple[str, str]:
    if kind not in _NUMBERS:
        what = "a nested array" if kind == _ARRAY else f"the unknown value type {kind}"
        raise Damaged(f"is damaged: key {shown(key)} has {what}, which llama.cpp rejects. {REMEDY}")
    return _NUMBERS[kind]
