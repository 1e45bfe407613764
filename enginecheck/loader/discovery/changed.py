"""The checkpoints that some changed files belong to, as a commit hook needs them."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property

from enginecheck.loader.containers.shards import is_index
from enginecheck.loader.discovery.listing import Discovered, Tree, is_model_config, is_training_state, may_matter
from enginecheck.loader.discovery.search import Found, found_in
from enginecheck.loader.filenames import GGUF_PART, is_gguf_companion
from enginecheck.loader.inputs import is_part_of_model
from enginecheck.loader.opening import CONFIG, files_of
from enginecheck.loader.sources.folders import LocalFolder, Place
from enginecheck.refusals import CheckpointError

_DEPTH = 2  # of a file's folder in its checkpoint, at most


def checkpoints_of(files: Iterable[str], config_only: bool = False) -> Iterator[Found]:
    """The checkpoints of each file: none for another tool's file, and several for a config that they share."""
    folders: dict[str, _Folder] = {}
    for file in files:
        path, name = posixpath.split(os.path.normpath(file).replace(os.sep, "/"))
        if path not in folders:
            folders[path] = _Folder(path)
        mistyped = not os.path.isdir(path or os.curdir) and may_matter(name)
        if mistyped or os.path.isdir(file):
            yield Found(file)
        elif owners := list(folders[path].owners(name)):
            yield from (found_in(folders[path].tree, entry) for entry in owners)
        elif config_only and name.endswith(".json") and is_model_config(LocalFolder(path, name), name):
            yield Found(file, os.path.realpath(file))


class _Folder:
    """A folder that has a changed file, with the few above it."""

    def __init__(self, path: str) -> None:
        above = path
        for _ in range(_DEPTH):
            above = above if posixpath.basename(above) == os.pardir else posixpath.dirname(above)
        self._root, self._path = LocalFolder(above), path.removeprefix(above).lstrip("/")
        self._stored: dict[Discovered, list[str]] = {}

    @cached_property
    def tree(self) -> Tree:
        paths = {"", posixpath.dirname(self._path), self._path}
        return Tree(
            self._root, {each: list(filter(may_matter, self._root.below(each).names() or ())) for each in paths}
        )

    def owners(self, name: str) -> Iterator[Discovered]:
        if name.startswith(".") or is_training_state(name):
            return
        entries = self.tree.entries
        here = [each for each in entries if each.folder == self._path]
        if wholes := [each for each in entries if self._path != each.folder and self._is_part(each)]:
            yield from wholes
        elif name.lower().endswith(".gguf") or any(each.file == name and each.is_gguf for each in here):
            ggufs = (each for each in here if each.is_gguf)
            yield from (each for each in ggufs if is_gguf_companion(name) or _whole(each.file) == _whole(name))
        elif name.lower().endswith(".safetensors") or is_index(name):
            yield from self._owners_of_weights([each for each in here if not each.is_gguf], name)
        elif name == CONFIG or is_part_of_model(name):
            yield from (each for each in here if not each.is_gguf)

    def _is_part(self, entry: Discovered) -> bool:
        return any(f"{self._path}/".startswith(f"{part}/") for part in entry.parts)

    def _owners_of_weights(self, entries: list[Discovered], name: str) -> list[Discovered]:
        """Weights that are no part of their folder's checkpoint are one themselves."""
        if name.startswith(("consolidated", "adapter_model.")) or name not in self.tree.files[self._path]:
            return entries
        return [each for each in entries if name in self._files(each)] or [Discovered(self._path, name)]

    def _files(self, entry: Discovered) -> list[str]:
        if entry not in self._stored:
            self._stored[entry] = list(self.tree.files[entry.folder])  # if it is damaged, any of them may be its own
            with suppress(CheckpointError):
                self._stored[entry] = files_of(Place(self.tree.folder(entry.folder), entry.file))
        return self._stored[entry]


def _whole(name: str) -> object:
    """A value that is equal for the parts of one GGUF."""
    part = re.fullmatch(GGUF_PART, name)
    return part.group(1, 3) if part else name
