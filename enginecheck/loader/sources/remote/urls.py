"""A folder on a web server."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar
from urllib.parse import SplitResult, quote, unquote

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Progress
from enginecheck.loader.faults import Damaged, truncated
from enginecheck.loader.filenames import has_file_ending
from enginecheck.loader.sources.folders import HEAD, FileStart, Folder, Place
from enginecheck.loader.sources.remote.downloads import Version, download
from enginecheck.loader.sources.remote.parallel import side_by_side
from enginecheck.loader.sources.remote.web import Client, Rejected, require_same, split_login

T = TypeVar("T")


class WebFolder(Folder):
    """Files under one address, read by ranges. `given` is the file that the user named, and `address` its whole URL."""

    def __init__(self, base: str, client: Client, given: str = "", address: str = "") -> None:
        self.label = unquote(base.rstrip("/").rpartition("/")[2])
        self._base = base
        self._client = client
        self._addresses = {given: address} if given else {}
        self._versions: dict[str, Version] = {}
        self._downloads: dict[str, str] = {}

    def where(self, name: str) -> str:
        return self._base + quote(name)

    def names(self) -> Sequence[str] | None:
        return None

    def each(self, work: Callable[[str], T], names: Sequence[str]) -> Iterator[T]:
        return side_by_side(work, names)

    def exists(self, name: str) -> bool:
        return self._if_there(name, lambda: self._part(name, 0, 1), needed=False) is not None

    def head(self, name: str, size: int = HEAD) -> FileStart | None:
        data = self._if_there(name, lambda: self._part(name, 0, size), needed=True)
        if data is None:
            return None
        head = FileStart(name, data, self._versions[name].size)
        return head._replace(data=self.prefix(head, min(size, head.size)))

    def read(self, name: str, most: int = limits.SMALL_FILE) -> bytes | None:
        needed = name == "config.json" or name in self._addresses
        return self._if_there(name, lambda: self._client.whole(self._url(name), most), needed=needed)

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        data = bytearray()
        with self.blaming(name):
            while len(data) < size:
                known = self._versions.get(name)
                if known and offset + size > known.size:
                    raise truncated(offset + size, known.size, at_least=True)
                part = self._part(name, offset + len(data), size - len(data))
                if not part:
                    raise Damaged("cannot be fetched: its server gives no bytes for a range.", code="source.network")
                data += part
        return bytes(data)

    def local_path(self, name: str, progress: Progress | None = None) -> str:
        if name not in self._downloads:
            if name not in self._versions and self.head(name, 1) is None:
                raise self.error(name, "cannot be read: no such file.", code="source.absent")
            url, version = self._url(name), self._versions[name]
            with self.blaming(name):
                stream = partial(self._client.stream, url, version)
                self._downloads[name] = download(url, name, version, stream, progress)
        return self._downloads[name]

    def _url(self, name: str) -> str:
        if name in self._addresses:
            return self._addresses[name]
        self.require_inside(name)
        return self._base + quote(name)

    def _part(self, name: str, offset: int, size: int) -> bytes:
        try:
            data, version = self._client.part(self._url(name), offset, size)
        except Rejected as rejection:
            if rejection.status != 416 or offset:
                raise
            data, version = b"", Version(0, "")  # an empty file has no range at all
        require_same(self._versions.setdefault(name, version), version)
        return data

    def _if_there(self, name: str, fetch: Callable[[], bytes], *, needed: bool) -> bytes | None:
        with self.blaming(name):
            try:
                return fetch()
            except Rejected as rejection:
                if rejection.status in (404, 410):
                    return None
                if rejection.denied:
                    self._denied(rejection, needed=needed)
                    return None
                raise

    def _denied(self, rejection: Rejected, *, needed: bool) -> None:
        """Object stores deny a file that is not there, so for an optional file that means absent."""
        if needed:
            raise rejection


def locate_url(url: SplitResult, authorization: str | None = None) -> Place:
    """The file or folder at a URL. Messages show neither its password nor its query, which may be a signature."""
    site, login = split_login(f"{url.scheme}://{url.netloc}")
    client = Client(login or authorization)
    parent, _, last = url.path.rpartition("/")
    name = unquote(last)
    folder = WebFolder(f"{site}{parent}/", client, name, f"{site}{url.path}{'?' if url.query else ''}{url.query}")
    if name and not has_file_ending(name):
        head = folder.head(name, 64) if folder.exists(name) else None
        if head is None or head.data.lstrip().startswith(b"<"):  # perhaps the page that lists a folder
            inner = WebFolder(f"{site}{url.path}/", client)
            if inner.exists("config.json"):
                return Place(inner)
    return Place(folder, name)
