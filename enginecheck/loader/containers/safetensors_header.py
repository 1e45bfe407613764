"""One safetensors file's header, held to the rules of the safetensors package."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from math import prod
from operator import sub
from typing import Any, NamedTuple, NoReturn

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import TensorInfo
from enginecheck.loader.faults import Damaged, truncated
from enginecheck.loader.formats.types import SAFETENSORS_BITS
from enginecheck.loader.jsontext import Pairs, parse_object
from enginecheck.loader.sources.folders import FileStart, Folder
from enginecheck.refusals.words import shown

_METADATA = "__metadata__"
_REMEDY = "Download or export it again."
_NUMBER = r"(0|[1-9][0-9]{0,17}+)"
_NAME = r'"([ !#-\[\]-~]*+)": ?'
_KIND = r'("dtype": ?"[A-Z0-9_]{1,32}+", ?"shape": ?\[[0-9, ]{0,200}+\])'
_OFFSETS = rf'"data_offsets": ?\[{_NUMBER}, ?{_NUMBER}\]'
# An entry as the safetensors package writes it, and with sorted keys as MLX does; the groups of kind, begin, end.
_SPELLINGS = (
    (rf"{_NAME}\{{{_KIND}, ?{_OFFSETS}\}}", (2, 3, 4)),
    (rf"{_NAME}\{{{_OFFSETS}, ?{_KIND}\}}", (4, 2, 3)),
)


class _Kind(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    nbytes: int | None  # None for an unknown dtype, or values that do not fill whole bytes


class _Table(NamedTuple):
    """The header by columns, so that a hundred thousand tensors are checked without a Python loop."""

    names: Sequence[str]
    kinds: Sequence[_Kind]
    begins: list[int]
    ends: list[int]


def read_safetensors(folder: Folder, head: FileStart, file: int) -> dict[str, TensorInfo]:
    """The tensors of a file, which is number `file` of its checkpoint."""
    length = int.from_bytes(head.data[:8], "little")
    start = 8 + length
    if length > limits.SAFETENSORS_HEADER:
        limit = limits.SAFETENSORS_HEADER
        raise Damaged(
            f"declares a header of {length:,} bytes, over the limit of {limit:,}. {_REMEDY}", code="source.limit"
        )
    if start > head.size:
        raise truncated(start, head.size, at_least=True)
    try:
        text = folder.prefix(head, start)[8:].decode()
        table = _usual_table(text) or _any_table(text)
    except ValueError as error:
        raise Damaged(f"has a header that is not valid JSON: {shown(error)}. {_REMEDY}") from None
    if not table.names:
        _check_end(start, head.size)
        return {}

    dtypes, shapes, needed = zip(*table.kinds, strict=True)
    sizes = tuple(map(sub, table.ends, table.begins))
    rows = zip(table.names, dtypes, shapes, repeat(file), map(start.__add__, table.begins), sizes, repeat(None))
    tensors = dict(zip(table.names, map(tuple.__new__, repeat(TensorInfo), rows), strict=True))
    if len(tensors) < len(table.names):
        _unique([(name, None) for name in table.names])
    # Ranges that are not empty cover the data exactly once if each begins where another ends.
    begins, ends = sorted(table.begins), sorted(table.ends)
    sound = sizes == needed and all(sizes) and begins == [0, *ends[:-1]]
    _check_end(start + (ends[-1] if sound else _check_ranges(table)), head.size)
    return tensors


def _usual_table(text: str) -> _Table | None:
    """The table of a header spelled as the usual writers spell it, at less than the cost of parsing it as JSON."""
    entry, groups = _SPELLINGS[text.find('"data_offsets"') < text.find('"shape"')]
    pieces = re.split(entry, text, maxsplit=limits.JSON_VALUES // 8)
    names, spelled, begins, ends = (pieces[group::5] for group in (1, *groups))
    if not names or not set(pieces[5:-1:5]) <= {",", ", "} or _METADATA in names:
        return None
    try:
        # With one stand-in for the run of entries, what is left must be the outer object and its metadata.
        rest = _parse(f'{pieces[0]}"":0{pieces[-1]}')
        _check_metadata(rest.pop(_METADATA, None))
        kinds = list(map(_spelled_kind, spelled))
    except (ValueError, Damaged):
        return None
    return _Table(names, kinds, list(map(int, begins)), list(map(int, ends))) if rest == {"": 0} else None


@lru_cache(maxsize=1024)
def _spelled_kind(text: str) -> _Kind:
    return _kind("", json.loads(f"{{{text}}}"))


def _any_table(text: str) -> _Table:
    header = _parse(text)
    _check_metadata(header.pop(_METADATA, None))
    kinds = [_kind(name, entry) for name, entry in header.items()]
    begins, ends = [], []
    for name, entry in header.items():
        offsets = entry.get("data_offsets")
        if not _are_sizes(offsets) or len(offsets) != 2:
            _malformed(name, "data_offsets that are not two whole numbers")
        begins.append(offsets[0])
        ends.append(offsets[1])
    return _Table(list(header), kinds, begins, ends)


def _parse(text: str) -> dict[str, Any]:
    header = parse_object(text, _unique, parse_constant=_no_constant)
    if re.search(r"\\u[dD]", text) and re.search("[\ud800-\udfff]", json.dumps(header, ensure_ascii=False)):
        raise ValueError("it holds half of a surrogate pair, which is not Unicode")
    return header


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"it holds {word}")


def _unique(pairs: Pairs) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise Damaged(f"has a duplicate name: {shown(key)} is in its header twice. {_REMEDY}")
            seen.add(key)
    return value


def _check_metadata(metadata: object) -> None:
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise Damaged(f"has {_METADATA} that is not a map of strings, which safetensors rejects. {_REMEDY}")


def _kind(name: str, entry: object) -> _Kind:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        _malformed(name, "no dtype")
    dtype, shape = entry["dtype"], entry.get("shape", "")
    if not _are_sizes(shape):
        _malformed(name, "a shape that is not a list of whole numbers")
    if len(shape) > limits.AXES:
        _malformed(name, f"{len(shape):,} axes, over the limit of {limits.AXES}")
    if prod(filter(None, shape)) >> 63:
        _malformed(name, "a shape too large for any file")
    if dtype not in SAFETENSORS_BITS:
        return _Kind(shown(dtype, 40), tuple(shape), None)
    nbytes, spare = divmod(prod(shape) * SAFETENSORS_BITS[dtype], 8)
    return _Kind(dtype, tuple(shape), None if spare else nbytes)


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(value) is int and 0 <= value < 1 << 64 for value in values)


def _malformed(name: str, what: str) -> NoReturn:
    raise Damaged(f"is damaged: tensor {shown(name)} has {what}. {_REMEDY}")


def _check_sizes(table: _Table) -> None:
    for name, (dtype, shape, nbytes), begin, end in zip(*table, strict=True):
        if dtype in SAFETENSORS_BITS and end - begin != nbytes:
            need = "does not fill whole bytes" if nbytes is None else f"needs {nbytes}"
            _malformed(name, f"a range of {end - begin} bytes, but {dtype} of shape {list(shape)} {need}")


def _check_ranges(table: _Table) -> int:
    """Where the data ends, if the ranges fit their tensors and cover it exactly once."""
    position, last, hole = 0, "", None
    for begin, end, name in sorted(zip(table.begins, table.ends, table.names, strict=True)):
        if end < begin:
            _malformed(name, f"a range that ends at {end}, before it begins at {begin}")
        if begin < position:
            raise Damaged(f"is damaged: the ranges of tensors {shown(last)} and {shown(name)} overlap. {_REMEDY}")
        # A range that has moved leaves a hole too, but the overlap is the better account of it.
        if begin > position and not hole:
            hole = name, f"a hole of {begin - position} bytes before it, which safetensors rejects"
        position, last = end, name
    _check_sizes(table)
    if hole:
        _malformed(*hole)
    return position


def _check_end(expected: int, actual: int) -> None:
    if actual < expected:
        raise truncated(expected, actual)
    if actual > expected:
        raise Damaged(
            f"has {actual - expected} trailing bytes that belong to no tensor, which safetensors rejects: "
            f"expected {expected} bytes, found {actual}. {_REMEDY}"
        )
