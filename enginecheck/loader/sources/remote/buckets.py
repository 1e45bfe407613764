"""A prefix in an object store as a folder. Each object is read in the version in which it was first seen."""

import posixpath
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from threading import Lock
from typing import TypeVar

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Progress
from enginecheck.loader.faults import Damaged, truncated
from enginecheck.loader.filenames import has_file_ending, is_inside
from enginecheck.loader.sources.folders import HEAD, FileStart, Folder, Place
from enginecheck.loader.sources.remote.downloads import Version, Write, download
from enginecheck.loader.sources.remote.parallel import side_by_side
from enginecheck.loader.sources.remote.stores import Store, connect
from enginecheck.refusals import CheckpointError
from enginecheck.refusals.words import shown

T = TypeVar("T")

_SHARD_HEAD = 1 << 14  # holds the header of a dense model's shard; a longer one takes a second request
_PART, _PARTS = 8 * limits.MIB, 8  # of a download, at a time
_KEPT = range(limits.MIB, 64 * limits.MIB)
_read_kept = lru_cache(2)(Store.read)  # a large tokenizer.json may be asked for by several checks in a row


class _Objects:
    """What is known of a store's objects, by `bucket/key`. The folders of one tree share it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._versions: dict[str, Version] = {}
        self._names: dict[str, list[str] | Damaged] = {}  # of each folder that was asked for; or the denial
        self._trees: list[str] = []  # prefixes that were listed to every depth
        self._lock = Lock()

    def names(self, folder: str) -> list[str] | Damaged:
        """What a folder holds, with a slash after each subfolder; or why it may not be listed."""
        with self._lock:
            if folder not in self._names and not f"{folder}/".startswith(tuple(self._trees)):
                try:
                    self._names[folder] = self._record(folder, self.store.listing(folder))
                except Damaged as fault:
                    if fault.code != "source.denied":
                        raise
                    self._names[folder] = fault
            return self._names.get(folder, [])

    def tree(self, root: str) -> list[str]:
        """Every object below a folder, from one listing, which then answers for each folder in it."""
        paths = [path for path in self._record(root, self.store.listing(root, deep=True)) if not path.endswith("/")]
        folders: dict[str, list[str]] = {}
        for path in paths:
            folder, _, name = f"{root}/{path}".rpartition("/")
            folders.setdefault(folder, []).append(name)
        with self._lock:
            self._names.update(folders)
            self._trees.append(f"{root}/")
        return paths

    def version(self, path: str, alone: bool = False) -> Version | None:
        """None only if the store says that there is no such object. `alone` spares listing its folder."""
        unknown = path not in self._versions
        if unknown and (alone or isinstance(self.names(path.rpartition("/")[0]), Damaged)):
            found = self.store.stat(path)
            return found and self._versions.setdefault(path, found)
        return self._versions.get(path)

    def _record(self, folder: str, listing: dict[str, Version]) -> list[str]:
        for name, version in listing.items():
            self._versions.setdefault(f"{folder}/{name}", version)
        return sorted(filter(is_inside, listing))


class BucketFolder(Folder):
    """The objects whose keys begin with one prefix."""

    def __init__(self, objects: _Objects, path: str) -> None:
        self.label = path.rpartition("/")[2]
        self._objects = objects
        self._path = path

    def where(self, name: str) -> str:
        return f"{self._objects.store.scheme}://{self._path}/{name}".rstrip("/")

    def names(self) -> Sequence[str] | None:
        with self.blaming(""):
            names = self._objects.names(self._path)
        return None if isinstance(names, Damaged) else [name for name in names if not name.endswith("/")]

    def walk(self) -> Iterable[str] | None:
        with self.blaming(""):
            return self._objects.tree(self._path)

    def below(self, path: str) -> Folder | None:
        return BucketFolder(self._objects, self._join(path)) if path else self

    def each(self, work: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        return side_by_side(work, names)

    def exists(self, name: str) -> bool:
        return self._version(name) is not None

    def head(self, name: str, size: int = HEAD) -> FileStart | None:
        if (version := self._version(name)) is None:
            return None
        size = min(size, version.size, _SHARD_HEAD if name.endswith(".safetensors") else size)
        return FileStart(name, self.read_range(name, 0, size), version.size)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        version = self._required(name)
        with self.blaming(name):
            if offset + size > version.size:
                raise truncated(offset + size, version.size, at_least=True)
            read = _read_kept if name.endswith(".json") and size in _KEPT else Store.read
            return read(self._objects.store, self._join(name), version, offset, size) if size else b""

    def local_path(self, name: str, progress: Progress | None = None) -> str:
        version = self._required(name)
        with self.blaming(name):
            return download(self.where(name), name, version, partial(self._stream, name, version.size), progress)

    def _stream(self, name: str, size: int, write: Write) -> None:
        def part(offset: int) -> bytes:
            return self.read_range(name, offset, min(_PART, size - offset))

        for data in side_by_side(part, range(0, size, _PART), _PARTS, ahead=_PARTS):
            write(data)

    def _join(self, name: str) -> str:
        self.require_inside(name)
        return f"{self._path}/{posixpath.normpath(name)}"

    def _version(self, name: str) -> Version | None:
        with self.blaming(name):
            return self._objects.version(self._join(name))

    def _required(self, name: str) -> Version:
        if (version := self._version(name)) is None:
            raise self.error(name, "cannot be read: no such file.", code="source.absent")
        return version


def locate_bucket(scheme: str, address: str) -> Place:
    """The object or the prefix that follows `s3://`, `gs://` or `az://`."""
    path, source = address.rstrip("/"), shown(f"{scheme}://{address}", 400)
    if not path.isprintable() or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise CheckpointError(f"{source} is not of the form {scheme}://bucket/path.", code="source.address")
    parent, _, name = path.rpartition("/")
    may_be_object = bool(parent) and not address.endswith("/")
    try:
        objects = _Objects(connect(scheme))
        # An object that is named as a file needs no listing, which may be long, or not allowed.
        if may_be_object and has_file_ending(name) and objects.version(path, alone=True):
            return Place(BucketFolder(objects, parent), name)
        names = objects.names(path)
        if isinstance(names, list) and names:
            return Place(BucketFolder(objects, path))
        if may_be_object and not has_file_ending(name) and _is_object(objects, path, names):
            return Place(BucketFolder(objects, parent), name)
        raise names if isinstance(names, Damaged) else objects.store.absent()
    except Damaged as fault:
        raise CheckpointError(f"{source} {fault}", code=fault.code) from None


def _is_object(objects: _Objects, path: str, listed: list[str] | Damaged) -> bool:
    try:
        return objects.version(path, alone=True) is not None
    except Damaged:
        if isinstance(listed, Damaged):  # which says more, since an answer to HEAD has no body
            return False
        raise
