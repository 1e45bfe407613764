"""One GGUF file's header, held to the rules of llama.cpp's reader."""

from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Digest, TensorInfo
from enginecheck.loader.containers.gguf_values import REMEDY, Cursor
from enginecheck.loader.faults import Damaged, truncated
from enginecheck.loader.formats.types import GGML_TYPES
from enginecheck.loader.sources.folders import FileStart, Folder
from enginecheck.refusals.words import shown

_LONGEST_NAME = 63
_MOST_AXES = 4


class GgufFile(NamedTuple):
    """A file's metadata, the stored type of each key, and its tensors, all with file number 0."""

    metadata: dict[str, Any]
    types: dict[str, str]
    tensors: dict[str, TensorInfo]
    digest: Digest


class _Entry(NamedTuple):
    name: str
    format: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int | None  # None for a type that we do not know


def read_gguf(folder: Folder, head: FileStart) -> GgufFile:
    """The header of a file that begins with GGUF's magic."""
    cursor = Cursor(folder, head)
    _check_version(cursor.unpack("4xI")[0])
    tensor_count, key_count = cursor.unpack("QQ")
    for what, count, most in (("tensor", tensor_count, limits.GGUF_TENSORS), ("key", key_count, limits.KEYS)):
        if count > most:
            raise _damaged(f"its {what} count of {count:,} is over the limit of {most:,}")
    cursor.expect(13 * key_count + 24 * tensor_count, "its counts")

    metadata: dict[str, Any] = {}
    types: dict[str, str] = {}
    for _ in range(key_count):
        key = _name(cursor.string())
        if not key or key in metadata:
            raise _damaged(f"the duplicate key {shown(key)} is in its metadata twice" if key else "a key is empty")
        metadata[key], types[key] = cursor.value(key)

    alignment = metadata.get("general.alignment", 32)
    if types.get("general.alignment", "u32") != "u32" or alignment.bit_count() != 1:
        found = f"{types['general.alignment']} {shown(alignment, 40)}"
        raise _damaged(f"general.alignment is {found}, and must be a u32 power of two")

    entries = [_entry(cursor) for _ in range(tensor_count)]
    tensors = _place(entries, _padded(cursor.position, alignment), alignment, head.size)
    return GgufFile(metadata, types, tensors, Digest(head.size, cursor.position, cursor.checksum()))


def _check_version(version: int) -> None:
    if version and not version & 0xFFFF:
        raise Damaged(
            "is a big-endian GGUF file, and only the little-endian byte order is read. "
            "Convert it with gguf-convert-endian, or use a little-endian build of the model.",
            code="source.not-a-checkpoint",
        )
    if version not in (2, 3):
        remedy = "Convert the model again with a current llama.cpp." if version < 2 else "It is damaged or very new."
        raise Damaged(
            f"is GGUF version {version}, and only versions 2 and 3 are read. {remedy}", code="source.not-a-checkpoint"
        )


def _name(data: bytes) -> str:
    name = data.decode(errors="backslashreplace")
    # llama.cpp compares C strings, so it would take such a name for another.
    if "\0" in name:
        raise _damaged(f"the name {shown(name, 80)} holds a zero byte")
    return name


def _entry(cursor: Cursor) -> _Entry:
    stored = cursor.string()
    name = _name(stored)
    if len(stored) > _LONGEST_NAME:
        raise _damaged(f"the tensor name {shown(name)} is longer than llama.cpp's limit of {_LONGEST_NAME} bytes")
    (axes,) = cursor.unpack("I")
    if axes > _MOST_AXES:
        raise _damaged(f"tensor {shown(name)} has {axes:,} dimensions, and GGUF allows {_MOST_AXES}")
    *sizes, type_id, offset = cursor.unpack(f"{axes}QIQ")
    shape = tuple(reversed(sizes))
    if prod(filter(None, shape)) >> 63:
        raise _damaged(f"tensor {shown(name)} has the shape {list(shape)}, too large for any file")
    kind = GGML_TYPES.get(type_id)
    if kind is None:
        return _Entry(name, f"ggml type {type_id}", shape, offset, None)
    row = sizes[0] if sizes else 1
    if row % kind.block:
        raise _damaged(f"tensor {shown(name)} has rows of {row}, not a multiple of {kind.name}'s block of {kind.block}")
    return _Entry(name, kind.name, shape, offset, prod(shape) // kind.block * kind.size)


def _place(entries: list[_Entry], start: int, alignment: int, size: int) -> dict[str, TensorInfo]:
    """llama.cpp wants each tensor right after the one before it in the header, padded to the alignment."""
    tensors: dict[str, TensorInfo] = {}
    expected = 0
    for number, (name, form, shape, offset, nbytes) in enumerate(entries, 1):
        if name in tensors:
            raise _damaged(f"the duplicate tensor name {shown(name)} is in its header twice")
        if offset != expected or offset % alignment:
            raise _misplaced(entries, entries[number - 1], expected, alignment)
        if nbytes is None:  # it takes up whatever lies before the next one
            following = entries[number].offset if number < len(entries) else size - start
            nbytes = max(following - offset, 1 if prod(shape) else 0)
        tensors[name] = TensorInfo(name, form, shape, 0, start + offset, nbytes)
        expected = offset + _padded(nbytes, alignment)
    if tensors:
        last = tensors[entries[-1].name]
        if last.offset + last.nbytes > size:  # the padding after it may be missing
            raise truncated(start + expected, size)
    return tensors


def _misplaced(entries: list[_Entry], entry: _Entry, expected: int, alignment: int) -> Damaged:
    filled = sorted((each for each in entries if prod(each.shape)), key=lambda each: each.offset)
    for first, second in pairwise(filled):
        if first.offset + (first.nbytes or 1) > second.offset:
            aside = f"; offset {entry.offset} is also off the alignment" if entry.offset % alignment else ""
            return _damaged(f"the ranges of tensors {shown(first.name)} and {shown(second.name)} overlap{aside}")
    why = f"not a multiple of the alignment {alignment}" if entry.offset % alignment else f"and must be {expected}"
    return _damaged(f"the offset of tensor {shown(entry.name)} is {entry.offset}, {why}")


def _padded(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def _damaged(what: str) -> Damaged:
    return Damaged(f"is damaged: {what}. {REMEDY}")
