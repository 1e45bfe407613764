"""Every checkpoint below a folder or a prefix."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from enginecheck.loader.discovery.listing import Discovered, Tree, may_matter
from enginecheck.loader.faults import cannot_read
from enginecheck.loader.inputs import is_part_of_model
from enginecheck.loader.sources import trees
from enginecheck.loader.sources.folders import LocalFolder, Place
from enginecheck.loader.sources.locating import Located
from enginecheck.loader.sources.ollama import MANIFEST
from enginecheck.refusals import CheckpointError
from enginecheck.refusals.gate import PassedOver
from enginecheck.refusals.words import listed

# Folders of other tools, and what a hub cache holds besides the snapshots of models.
_NEVER = (
    r"(^|/)(\.(git|hg|svn|dvc|venv|tox|locks|no_exist|ipynb_checkpoints|snapshots?|zfs|Trash[^/]*)|__MACOSX"
    r"|__pycache__|lost\+found|node_modules|site-packages|wandb|huggingface/xet|(datasets|spaces)--[^/]+"
    r"|models--[^/]+/(blobs|refs))(/|$)"
)
_FILE_ENDING = r"(?i)\.[a-z][a-z0-9]{0,10}$"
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


def root_of(source: Located) -> Located:
    """A source in the spelling that the checkpoints below it start with, such as `hf://org/name` for a hub id."""
    if not os.path.lexists(source):
        with suppress(CheckpointError):
            if not (place := source.place()).file:
                return Located(place.folder.where(""), place)
    return source


def search(source: str, excluded: Callable[[str], bool] = lambda source: False, config_only: bool = False) -> Searched:
    """The checkpoints below a folder, or the file that was given. A folder that has none is an error."""
    source, skipped = Located(source), list[str]()

    def is_skipped(path: str) -> bool:
        if found := excluded(path):
            skipped.append(path)
        return found

    try:
        place = source.place()
        if place.file:
            return Searched([Found(source)], [])
        # The folder of a repository in the hub's cache stands here for all its snapshots.
        root = LocalFolder(str(source)) if os.path.isdir(source) else place.folder
        result = _search(place._replace(folder=root), is_skipped, config_only)
    except CheckpointError as error:
        return Searched([Found(source, error=error)], [])
    if result.found:
        return result
    said = "holds no safetensors or GGUF checkpoint at any depth, so nothing was checked."
    if skipped:
        said += f" These were excluded: {listed(skipped, 3)}."
    empty = root.error("", said, code="source.not-a-checkpoint")
    return result._replace(found=[Found(source, error=empty)])


def _search(place: Place, excluded: Callable[[str], bool], config_only: bool) -> Searched:
    root, walked = place.folder, []
    if isinstance(root, LocalFolder):
        walked = list(_walk(root, excluded))
        files = {each.path: each.files for each in walked}
    elif (names := root.walk()) is not None:
        files = _by_folder(names)
    else:
        raise root.error("", "cannot be listed, so it cannot be searched. Name each checkpoint.", code="source.address")
    tree = Tree(root, files, config_only, place.findings)
    found = [found_in(tree, entry) for entry in tree.entries]
    passed_over = [PassedOver(root.where(path), why) for path, why in tree.passed_over]
    holders = {entry.folder for entry in tree.entries if not entry.file}
    for path, _, dead_links, error in walked:
        if error:
            found.append(Found(root.where(path), error=root.error(path, cannot_read(error))))
        for name, why in dead_links.items():
            link = posixpath.join(path, name)
            if why == trees.BROKEN and path not in holders and not re.search(_FILE_ENDING, name):
                # It may be a model on a disk that is not mounted.
                fault = "is a broken link: its target is gone. Mend it, or leave it out with --exclude."
                found.append(Found(root.where(link), error=root.error(link, fault, code="source.absent")))
            elif not is_part_of_model(name):  # of such a file, its checkpoint's check says what is wrong
                passed_over.append(PassedOver(root.where(link), why))
    found = [each for each in found if not excluded(each.source)]
    return Searched(found, sorted(each for each in passed_over if not excluded(each.path)))


def found_in(tree: Tree, entry: Discovered) -> Found:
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


def _walk(root: LocalFolder, excluded: Callable[[str], bool]) -> Iterator[trees.Walked]:
    own = os.path.basename(os.path.abspath(root.where("")))
    own = f"{own}/" if own.startswith("models--") else ""
    for each in trees.walk(
        root.where(""), lambda path: not (re.search(_NEVER, own + path) or excluded(root.where(path)))
    ):
        is_manifests = re.fullmatch(MANIFEST, f"{each.path}/tag")
        yield each if is_manifests else each._replace(files=list(filter(may_matter, each.files)))


def _by_folder(names: Iterable[str]) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {}
    for path, _, name in sorted(each.rpartition("/") for each in names):
        if may_matter(name) and not re.search(_NEVER, path):
            files.setdefault(path, []).append(name)
    return files
