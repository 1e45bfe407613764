"""Sources that are one checkpoint: its folder, its index, its config and each of its shards."""

import os
import re
from collections.abc import Sequence

from enginecheck.loader.filenames import GGUF_PART
from enginecheck.loader.opening import files_of
from enginecheck.loader.sources.folders import LocalFolder, Place
from enginecheck.loader.sources.locating import Located
from enginecheck.refusals import CheckpointError


def identities(sources: Sequence[Located]) -> list[object]:
    """A value for each source that is equal for two of one checkpoint. A source alone in its folder is not read."""
    found: list[object] = list(map(str, sources))
    folders: dict[str, list[tuple[int, Place]]] = {}
    for at, source in enumerate(sources):
        try:
            place = source.place()
        except CheckpointError:
            continue  # which is that source's verdict
        if not place.modelfile:  # Ollama's models share blobs
            where = place.folder.where("")
            where = os.path.realpath(where) if isinstance(place.folder, LocalFolder) else where
            folders.setdefault(where, []).append((at, place))
    for where, places in folders.items():
        firsts: dict[str, object] = {}  # each index is read once, not once for each shard
        for at, place in places if len(places) > 1 else ():
            if place.file not in firsts:
                files = _files(place)
                firsts |= dict.fromkeys([*files, place.file], firsts.get(files[0], files[0]))
            found[at] = where, firsts[place.file]
    return found


def _files(place: Place) -> list[str]:
    try:
        files = files_of(place)
    except CheckpointError:
        files = [place.file]
    part = re.fullmatch(GGUF_PART, files[0])
    return [f"{part[1]}-00001-of-{part[3]}.gguf"] if part else files
