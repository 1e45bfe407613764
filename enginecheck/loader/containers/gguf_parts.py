"""A GGUF checkpoint from any one of its parts."""

import re

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Checkpoint, Progress
from enginecheck.loader.containers.gathering import gather
from enginecheck.loader.containers.gguf_header import GgufFile, read_gguf
from enginecheck.loader.containers.gguf_values import REMEDY
from enginecheck.loader.containers.sniff import kind_of
from enginecheck.loader.faults import Damaged
from enginecheck.loader.filenames import GGUF_PART
from enginecheck.loader.sources.folders import FileStart, Folder
from enginecheck.refusals.words import shown

_SPLIT_TYPES = {"split.no": "u16", "split.count": "u16", "split.tensors.count": "i32"}


def open_gguf(folder: Folder, head: FileStart, progress: Progress | None) -> Checkpoint:
    """The whole checkpoint that a file belongs to."""
    with folder.blaming(head.name):
        given = read_gguf(folder, head)
        stem, names = _part_names(head.name, given)
    parts = {head.name: given}

    def read(name: str) -> GgufFile:
        part = parts.get(name) or _read_part(folder, name, len(names))
        number = names.index(name)
        if len(names) > 1:
            with folder.blaming(name):
                _check_split_key(part, "split.no", number)
                _check_split_key(part, "split.count", len(names))
        if not number:
            parts[name] = part
            return part
        return part._replace(tensors={key: info._replace(file=number) for key, info in part.tensors.items()})

    tensors = gather(folder, names, lambda name: read(name).tensors, progress)
    first = parts[names[0]]
    if len(names) > 1:
        with folder.blaming(names[0]):
            _check_split_key(first, "split.tensors.count", len(tensors))
    title, digests = shown(stem.rpartition("/")[2]), {names[0]: first.digest}  # only the first holds a vocabulary
    return Checkpoint(title, "gguf", first.metadata, tensors, names, folder, types=first.types, digests=digests)


def _part_names(name: str, file: GgufFile) -> tuple[str, list[str]]:
    """The model's name, and all its files."""
    count = _split_value(file, "split.count") if "split.count" in file.metadata else 1
    part = re.fullmatch(GGUF_PART, name)
    if count <= 1:  # merging leaves a count of 0
        return re.sub(r"(?i)(-00001-of-00001)?\.gguf$", "", name) or name, [name]
    if count > limits.FILES:
        raise Damaged(
            f"has a split.count of {count:,}, over the limit of {limits.FILES:,}. {REMEDY}", code="source.limit"
        )
    number = _split_value(file, "split.no") + 1
    if not part or (int(part[2]), int(part[3])) != (number, count) or number > count:
        raise Damaged(
            f"is part {number} of {count} by its split.no and split.count, so its name must end in "
            f"-{number:05}-of-{count:05}.gguf for the other parts to be found. Restore the names of the parts."
        )
    return part[1], [f"{part[1]}-{each:05}-of-{count:05}.gguf" for each in range(1, count + 1)]


def _read_part(folder: Folder, name: str, count: int) -> GgufFile:
    head = folder.head(name)
    with folder.blaming(name):
        if head is None:
            raise Damaged(
                f"is missing: the model is split into {count} parts. Put them all in one folder.", code="source.absent"
            )
        if kind_of(head) != "gguf":
            raise Damaged(f"is not a GGUF file. {REMEDY}")
        return read_gguf(folder, head)


def _split_value(file: GgufFile, key: str) -> int:
    if file.types.get(key) != _SPLIT_TYPES[key]:
        found = f"has {key} as {file.types[key]}" if key in file.types else f"lacks {key}"
        raise Damaged(f"{found}, where llama.cpp needs {_SPLIT_TYPES[key]}. Split the model again.")
    return int(file.metadata[key])


def _check_split_key(file: GgufFile, key: str, expected: int) -> None:
    if (found := _split_value(file, key)) != expected:
        raise Damaged(f"has {key} {found}, not {expected}: the parts are not of one split. Download them all again.")
