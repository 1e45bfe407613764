"""The one cache of downloads from web servers and object stores."""

import hashlib
import os
from collections.abc import Callable
from typing import NamedTuple

from enginecheck.loader.checkpoint import Progress
from enginecheck.loader.faults import Damaged
from enginecheck.loader.sources.remote.partials import partial_folder, remove_abandoned
from enginecheck.refusals.words import shown

Write = Callable[[bytes], None]


class Version(NamedTuple):
    """What tells one content of a file from another. `tag` is empty where the server gives none."""

    size: int
    tag: str


def download(
    address: str, name: str, version: Version, stream: Callable[[Write], None], progress: Progress | None
) -> str:
    """The path of this version in the cache. If it is not there yet, `stream` is asked to write it, front to back."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser(os.path.join("~", ".cache"))
    cache = os.path.join(home, "enginecheck", "downloads")
    path = os.path.join(cache, hashlib.sha256(ascii((address, *version)).encode()).hexdigest())
    remove_abandoned(cache)
    # Without a tag, nothing shows that an earlier download is still the file on the server.
    if version.tag and os.path.isfile(path) and os.path.getsize(path) == version.size:
        return path
    try:
        os.makedirs(cache, exist_ok=True)
        with partial_folder(cache) as scratch:
            with open(os.path.join(scratch, "file"), "wb") as file:

                def write(chunk: bytes) -> None:
                    try:
                        file.write(chunk)
                    except OSError as error:  # which a client would take for a fault of the network
                        raise _cannot_save(cache, error) from None
                    if progress:
                        progress(f"Downloading {shown(name)}", file.tell(), version.size)

                stream(write)
            os.replace(file.name, path)
    except OSError as error:
        raise _cannot_save(cache, error) from None
    return path


def _cannot_save(cache: str, error: OSError) -> Damaged:
    return Damaged(
        f"cannot be saved in {shown(cache)}: {error.strerror}. Set XDG_CACHE_HOME to another folder.",
        code="source.unreadable",
    )
