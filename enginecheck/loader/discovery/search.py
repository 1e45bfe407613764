"""Every checkpoint below a folder or a prefix."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from enginecheck.loader.discovery.listing import Entry, Tree, may_matter
from enginecheck.loader.faults import cannot_read
from enginecheck.loader.inputs import is_part_of_model
from enginecheck.loader.sources import trees
from enginecheck.loader.sources.folders import Folder, LocalFolder
from enginecheck.loader.sources.locating import Located
from enginecheck.loader.sources.ollama import MANIFEST
from enginecheck.refusals import CheckpointError
from enginecheck.refusals.gate import PassedOver
from enginecheck.refusals.words import listed, shown

# Folders of other tools, and what a hub cache holds besides the snapshots of models.
_NEVER = (
    r"(^|/)(\.(git|hg|svn|dvc|venv|tox|locks|no_exist|ipynb_checkpoints|snapshots?|zfs|Trash[^/]*)|__MACOSX|__pycache__"
    r"|lost\+found|node_modules|site-packages|(datasets|spaces)--[^/]+|models--[^/]+/(blobs|refs)|huggingface/xet)(/|$)"
)
_SNAPSHOT = r"(^|/)models--[^/]+/snapshots/"


class Found(NamedTuple):
    """A checkpoint to check, or the `error` that a place gave in its stead."""

    source: str
    identity: object = None  # equal for two paths to one checkpoint
    is_adapter: bool = False
    error: CheckpointError | None = None


class Searched(NamedTuple):
    """What lies below one source."""

    found: list[Found]
    passed_over: list[PassedOver]


def search(source: str, excluded: Callable[[str], bool] = lambda source: False, config_only: bool = False) -> Searched:
    """The checkpoints below a folder, or the file that was given. A folder that has none is an error."""
    source = Located(source)
    try:
        place = source.place()
        if place.file:
            return Searched([Found(source)], [])
        # The folder of a repository in the hub's cache stands here for all its snapshots.
        root = LocalFolder(str(source)) if os.path.isdir(source) else place.folder
        result = _search(root, excluded, config_only)
    except CheckpointError as error:
        return Searched([Found(source, error=error)], [])
    if not result.found:
        seen = listed([f"{each.path} ({each.why})" for each in result.passed_over], 3)
        said = "holds no safetensors or GGUF checkpoint at any depth that is not excluded, so nothing was checked."
        empty = root.error("", said + f" It has {seen}." * bool(seen), code="source.not-a-checkpoint")
        return Searched([Found(source, error=empty)], [])
    return result


def _search(root: Folder, excluded: Callable[[str], bool], config_only: bool) -> Searched:
    result = Searched([], [])
    if isinstance(root, LocalFolder):
        files = _walk(root, excluded, result)
    elif (names := root.walk()) is not None:
        files = _by_folder(names)
    else:
        raise root.error("", "cannot be listed, so it cannot be searched. Name each checkpoint.", code="source.address")
    tree = Tree(root, files, config_only)
    found = (found_in(tree, entry) for entry in tree.entries)
    result.found.extend(each for each in found if not excluded(each.source))
    result.passed_over.extend(PassedOver(root.where(path), why) for path, why in tree.passed_over)
    return result._replace(passed_over=sorted(each for each in result.passed_over if not excluded(each.path)))


def found_in(tree: Tree, entry: Entry) -> Found:
    """An entry as a source."""
    source = tree.source(entry)
    if not isinstance(tree.root, LocalFolder):
        return Found(source, str(source), entry.is_adapter)
    identity: object = os.path.realpath(source)
    if not entry.is_gguf and re.search(_SNAPSHOT, os.path.abspath(source).replace(os.sep, "/")):
        # Commits that changed only the model card have the same blobs.
        held = [
            posixpath.join(path, name) for path in (entry.folder, *entry.parts) for name in tree.files.get(path, ())
        ]
        blobs = {(os.path.basename(name), os.path.realpath(tree.root.where(name))) for name in held}
        identity = entry.file, frozenset(each for each in blobs if is_part_of_model(each[0]))
    return Found(source, identity, entry.is_adapter)


def _walk(root: LocalFolder, excluded: Callable[[str], bool], result: Searched) -> dict[str, list[str]]:
    own = os.path.basename(os.path.abspath(root.where("")))
    own = f"{own}/" if own.startswith("models--") else ""

    def wants(path: str) -> bool:
        return not re.search(_NEVER, own + path) and not excluded(root.where(path))

    files = {}
    for path, names, dead_links, error in trees.walk(root.where(""), wants):
        if error:
            fault, where = cannot_read(error), root.where(path)
            result.found.append(Found(where, error=CheckpointError(f"{shown(where, 400)} {fault}", code=fault.code)))
        files[path] = names if re.fullmatch(MANIFEST, f"{path}/tag") else list(filter(may_matter, names))
        # The check of a checkpoint says what is wrong with one of its own files.
        dead = ((name, why) for name, why in dead_links.items() if not is_part_of_model(name))
        result.passed_over.extend(PassedOver(root.where(posixpath.join(path, name)), why) for name, why in dead)
    return files


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for path, _, name in sorted(each.rpartition("/") for each in names):
        if may_matter(name) and not re.search(_NEVER, path):
            files.setdefault(path, []).append(name)
    return files
