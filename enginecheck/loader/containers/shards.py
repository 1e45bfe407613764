"""Which safetensors files make up a checkpoint, chosen as transformers chooses them, and their tensors."""

import re
from collections.abc import Sequence
from operator import countOf
from typing import NamedTuple

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Progress, TensorInfo
from enginecheck.loader.containers.gathering import gather
from enginecheck.loader.containers.safetensors_header import read_safetensors
from enginecheck.loader.containers.sniff import kind_of
from enginecheck.loader.faults import Damaged
from enginecheck.loader.filenames import is_inside
from enginecheck.loader.jsontext import parse_file
from enginecheck.loader.sources.folders import FileStart, Folder
from enginecheck.refusals import CheckpointError, Findings
from enginecheck.refusals.words import listed, shown

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER = "adapter_model.safetensors"
_SHARD = r"(?s)(.*)-([0-9]{1,9})-of-([0-9]{1,9})(\.safetensors)"


class Shards(NamedTuple):
    """The files, and the index that lists them if there is one."""

    files: list[str]
    index_name: str | None = None
    weight_map: dict[str, str] | None = None


def is_index(name: str) -> bool:
    """Whether a file is named as an index; a variant's is `model.safetensors.index.fp16.json`."""
    return ".safetensors.index." in name and name.endswith(".json") and not name.startswith(".")


def safetensors_models(folder: Folder) -> list[str]:
    """One file for each checkpoint that the folder may mean."""
    listing = folder.names()
    if listing is None:
        return next(([name] for name in (SINGLE, INDEX) if folder.exists(name)), [])
    return safetensors_among(listing)


def safetensors_among(listing: Sequence[str]) -> list[str]:
    """One file for each checkpoint that a folder with these files may mean."""
    for name in (SINGLE, INDEX):
        if name in listing:
            return [name]
    names = [name for name in listing if "/" not in name and not name.startswith(".")]
    firsts: dict[object, str] = {}
    for name in names:
        if name.lower().endswith(".safetensors"):
            shard = re.fullmatch(_SHARD, name)
            firsts.setdefault(shard.group(1, 3) if shard else name, name)
    models = list(filter(is_index, names)) or list(firsts.values())
    return [name for name in models if name != ADAPTER and not name.startswith("consolidated")] or models


def shards_of_index(folder: Folder, name: str, findings: Findings) -> Shards:
    """The checkpoint that an index stands for."""
    shards = _read_index(folder, name, findings)
    if name == INDEX and shards.files != [SINGLE] and folder.exists(SINGLE):
        if not all(folder.each(folder.exists, shards.files)):
            return shards_of_file(folder, SINGLE, findings)
        _warn_of_single(findings)
    return shards


def shards_of_file(folder: Folder, name: str, findings: Findings) -> Shards:
    """The checkpoint that a safetensors file is, or is a shard of."""
    if name == SINGLE:
        return _single(folder, findings)
    shard = re.fullmatch(_SHARD, name)
    own = [f"{shard[1].removesuffix('.safetensors')}.safetensors.index.json"] if shard else []
    listing = folder.names()
    for index in dict.fromkeys([INDEX, *own, *filter(is_index, listing or ())]):
        if not (folder.exists(index) if listing is None else index in listing):
            continue
        seen = Findings()
        try:
            shards = _read_index(folder, index, seen)
        except CheckpointError:
            if index in own or (shard and index == INDEX):
                raise
            continue  # another model's broken index
        if name in shards.files:
            findings.extend(seen)
            if index == INDEX and folder.exists(SINGLE):
                _warn_of_single(findings)
            return shards
    if not shard or int(shard[3]) <= 1:
        return Shards([name])
    findings.warn("file.no-index", "no index lists the shards, so transformers cannot load them", INDEX)
    return Shards(_numbered(folder, shard))


def _single(folder: Folder, findings: Findings) -> Shards:
    if not folder.exists(INDEX):
        return Shards([SINGLE])
    try:
        shards = _read_index(folder, INDEX, Findings())
        if shards.files == [SINGLE]:
            return shards
        fault = f"lists {listed([name for name in shards.files if name != SINGLE], 2)}"
    except CheckpointError:
        fault = "cannot be read"
    findings.warn("file.stale-index", f"{INDEX} is stale: it {fault}, but {SINGLE} is what loads", INDEX)
    return Shards([SINGLE])


def _warn_of_single(findings: Findings) -> None:
    findings.warn("file.shadowed", f"the shards were checked, but transformers would load {SINGLE} instead", SINGLE)


def _numbered(folder: Folder, shard: re.Match[str]) -> list[str]:
    stem, number, count, ending = shard.groups()
    if int(count) > limits.FILES or int(number) > int(count):
        raise folder.error(
            shard[0], f"is named as shard {int(number)} of {int(count)}. Restore its name and its index."
        )
    names = [f"{stem}-{each:0{len(number)}}-of-{count}{ending}" for each in range(int(count) + 1)]
    if not folder.exists(names[0]):
        return names[1:]
    return names if folder.exists(names[-1]) else names[:-1]  # writers that count from 0 end either way


def _read_index(folder: Folder, name: str, findings: Findings) -> Shards:
    with folder.blaming(name):
        data = folder.read(name)
        if data is None:
            raise Damaged("cannot be read: no such file.", code="source.absent")
        weight_map = parse_file(data, name, findings).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
            raise Damaged("has no weight_map from tensor names to file names. Download or export it again.")
        files = sorted(set(weight_map.values()))
        if len(files) > limits.FILES:
            raise Damaged(f"lists {len(files):,} shards, over the limit of {limits.FILES:,}.", code="source.limit")
        for file in files:
            if not is_inside(file):
                raise Damaged(f"lists the shard '{shown(file)}', which is outside the checkpoint's folder.")
        if any(file.startswith("./") for file in files):
            weight_map = {tensor: file.removeprefix("./") for tensor, file in weight_map.items()}
            files = sorted(set(weight_map.values()))
    return Shards(files, name, weight_map)


def read_shards(
    folder: Folder, shards: Shards, known: FileStart, findings: Findings, progress: Progress | None
) -> dict[str, TensorInfo]:
    """Every shard's tensors. `known` is a file whose start has been read already."""
    numbers = {name: number for number, name in enumerate(shards.files)}
    weight_map = shards.weight_map or {}
    agreed: list[int] = []  # for each shard, how many of its tensors the index puts there

    def read(name: str) -> dict[str, TensorInfo]:
        head = known if name == known.name else folder.head(name)
        with folder.blaming(name):
            if head is None:
                raise _missing(folder, name, shards.files)
            if kind_of(head) != "safetensors":
                raise Damaged("is not a safetensors file. Download or export it again.")
            found = read_safetensors(folder, head, numbers[name])
        agreed.append(countOf(map(weight_map.get, found), name))
        return found

    tensors = gather(folder, shards.files, read, progress)
    if weight_map and not sum(agreed) == len(weight_map) == len(tensors):
        _compare(shards, weight_map, tensors, findings)
    return tensors


def _missing(folder: Folder, name: str, files: Sequence[str]) -> Damaged:
    present = set(folder.names() or files)
    others = [file for file in files if file not in present and file != name and "/" not in file]
    also = f", as {'are' if others[1:] else 'is'} {listed(others)}" if others else ""
    return Damaged(
        f"is missing{also}: the checkpoint has {len(files)} shards. Put them all in one folder.", code="source.absent"
    )


def _compare(shards: Shards, weight_map: dict[str, str], tensors: dict[str, TensorInfo], findings: Findings) -> None:
    """transformers takes only file names from an index, so the headers decide; other loaders trust the map."""
    wrong = [name for name, info in tensors.items() if weight_map.get(name) != shards.files[info.file]]
    faults = {
        "lists {}, which no shard holds": [name for name in weight_map if name not in tensors],
        "leaves out {}": [name for name in wrong if name not in weight_map],
        "gives the wrong shard for {}": [name for name in wrong if name in weight_map],
    }
    for fault, names in faults.items():
        if names:
            message = f"{shown(shards.index_name)} {fault.format(listed(names, 3))}"
            findings.warn("file.index-differs", message, shards.index_name)
