"""What the header readers need of a folder, and the folder on this machine."""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple, TypeVar

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Modelfile, Progress
from enginecheck.loader.faults import Damaged, cannot_read, truncated
from enginecheck.loader.filenames import is_inside
from enginecheck.refusals import CheckpointError, Findings
from enginecheck.refusals.words import shown

T = TypeVar("T")

HEAD = 1 << 16  # holds most headers of a shard whole


class FileStart(NamedTuple):
    """A file's first bytes, and its whole size."""

    name: str
    data: bytes
    size: int


class Folder(ABC):
    """The `Files` of a checkpoint, with what opening needs besides. `label` is a short name for people."""

    label: str

    @abstractmethod
    def where(self, name: str) -> str:
        """The file as a source that a user could type; the folder itself for an empty name."""

    @abstractmethod
    def names(self) -> Sequence[str] | None:
        """The files in the folder, sorted; None where there is no way to list them."""

    @abstractmethod
    def head(self, name: str, size: int = HEAD) -> FileStart | None:
        """Up to `size` bytes from the start of a file; None if it is not there."""

    @abstractmethod
    def read_range(self, name: str, offset: int, size: int) -> bytes:
        """Exactly `size` bytes of a file."""

    @abstractmethod
    def local_path(self, name: str, progress: Progress | None = None) -> str:
        """A path to the file on this machine. A remote file is downloaded first."""

    def exists(self, name: str) -> bool:
        """Whether a file is there."""
        return self.head(name, 1) is not None

    def walk(self) -> Iterable[str] | None:
        """Every file at any depth, as a relative name with slashes; None where there is no way to list them."""
        return self.names()

    def below(self, path: str) -> "Folder | None":
        """A subfolder that shares what `walk` found; None if it has to be looked up anew, as `where(path)`."""
        return None

    def identity(self, name: str) -> object:
        """A value that is equal for two spellings of one file."""
        return self.where(name)

    def on_disk(self) -> str | None:
        """The directory on this machine that files are read from, if there is one."""
        return None

    def read(self, name: str, most: int = limits.SMALL_FILE) -> bytes | None:
        """A small file, whole; None if it is not there."""
        head = self.head(name)
        if head is None:
            return None
        if head.size > most:
            raise self.error(
                name, f"has {head.size:,} bytes, over the limit of {most:,} for such a file.", code="source.limit"
            )
        return self.prefix(head, head.size)

    def prefix(self, head: FileStart, size: int) -> bytes:
        """The first `size` bytes of a file, reading only those that `head` lacks."""
        have = len(head.data)
        return head.data[:size] if size <= have else head.data + self.read_range(head.name, have, size - have)

    def each(self, work: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        """`work` for each file, in order. A remote folder works on several at a time."""
        return map(work, names)

    def error(self, name: str, fault: object, code: str = "source.damaged") -> CheckpointError:
        """The error for a fault of one file. A `Damaged` has its own code."""
        code = fault.code if isinstance(fault, Damaged) else code
        return CheckpointError(f"{shown(self.where(name), 400)} {fault}", code=code)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Put the file's name to a fault found while reading it."""
        try:
            yield
        except Damaged as fault:
            raise self.error(name, fault) from None

    def require_inside(self, name: str) -> None:
        """Names come from indexes and configs, which anyone may have written."""
        if not is_inside(name):
            raise CheckpointError(
                f"The file name '{shown(name)}' leads outside the checkpoint's folder.", code="source.damaged"
            )


class Place(NamedTuple):
    """Where a source is. `file` is empty for the folder itself; `title` overrides the name that the files suggest."""

    folder: Folder
    file: str = ""
    title: str = ""
    findings: Findings | None = None
    modelfile: Modelfile | None = None


class LocalFolder(Folder):
    """A directory. Links are not resolved: in a hub cache, a file's siblings lie beside the link."""

    def __init__(self, path: str, given: str = "") -> None:
        self._typed = path
        self._given = given  # the user's own choice of file may have any name
        # The working directory may change before the weights are read.
        self._path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
        whole = os.path.normpath(self._path)
        snapshot = re.search(r"models--([^/\\]+)[/\\]snapshots[/\\][^/\\]+$", whole)
        self.label = snapshot[1].split("--")[-1] if snapshot else os.path.basename(whole) or whole

    def where(self, name: str) -> str:
        return os.path.join(self._typed, name) if name else self._typed or os.curdir

    def names(self) -> Sequence[str] | None:
        try:
            with os.scandir(self._path) as entries:
                return sorted(entry.name for entry in entries if not _is_folder(entry))
        except OSError:
            return None

    def exists(self, name: str) -> bool:
        return os.path.isfile(self._join(name))

    def below(self, path: str) -> "LocalFolder":
        return LocalFolder(self.where(path))

    def identity(self, name: str) -> object:
        return file_identity(self._join(name))

    def on_disk(self) -> str | None:
        return self._path

    def head(self, name: str, size: int = HEAD) -> FileStart | None:
        if not os.path.lexists(self._join(name)):
            return None
        with self._open(name) as file:
            return FileStart(name, file.read(size), os.fstat(file.fileno()).st_size)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        with self._open(name) as file:
            actual = os.fstat(file.fileno()).st_size
            file.seek(min(offset, actual))
            data = file.read(min(size, actual))
        if len(data) < size:
            raise self.error(name, truncated(offset + size, actual, at_least=True))
        return data

    def local_path(self, name: str, progress: Progress | None = None) -> str:
        path = self._join(name)
        if not os.path.isfile(path):
            raise self.error(name, "cannot be read: no such file.", code="source.absent")
        return path

    def _join(self, name: str) -> str:
        if name != self._given:
            self.require_inside(name)
        return os.path.join(self._path, name)

    @contextmanager
    def _open(self, name: str) -> Iterator[BinaryIO]:
        path = self._join(name)
        try:
            # Opening a pipe would wait for ever, and opening a device may act on it.
            mode = os.stat(path).st_mode
            if not stat.S_ISREG(mode):
                kind = _NOT_FILES.get(stat.S_IFMT(mode), "a device")
                raise self.error(
                    name,
                    f"is {kind}, not a regular file. Give the checkpoint's file or folder.",
                    code="source.not-a-checkpoint",
                )
            with open(path, "rb") as file:
                yield file
        except OSError as error:
            if isinstance(error, FileNotFoundError) and os.path.islink(path):
                raise self.error(
                    name, "is a broken link: its target is gone. Download or copy it again.", code="source.absent"
                ) from None
            raise self.error(name, cannot_read(error)) from None


_NOT_FILES = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFSOCK: "a socket"}


def file_identity(path: str) -> object:
    """A value that is equal for every path and link to one file, even to one that is not there yet."""
    try:
        found = os.stat(path)
    except OSError:
        return os.path.realpath(path)
    return found.st_dev, found.st_ino


def _is_folder(entry: "os.DirEntry[str]") -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a loop of links must not hide the other files
        return False
