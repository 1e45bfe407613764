"""Lists a folder on this machine at every depth. Links are followed, each once, and a loop of them ends nothing."""

import errno
import os
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

LOOP = "a link loop"
BROKEN = "a broken link"


class Walked(NamedTuple):
    """A folder, by its path from the root, with slashes."""

    path: str
    files: list[str]  # without the hidden ones
    dead_links: dict[str, str]  # LOOP or BROKEN, by name
    error: OSError | None = None


class _Scan(NamedTuple):
    files: list[str]
    folders: list[str]
    links: dict[str, str]  # the real path of each link to a folder
    dead_links: dict[str, str]


def walk(root: str, wants_folder: Callable[[str], bool]) -> Iterator[Walked]:
    """Every folder that is wanted. Those behind a link come last."""
    scans: dict[str, _Scan] = {}
    start = os.path.realpath(root)
    # A path, its real path, and the real folders that were left through a link on the way to it.
    pending = deque[tuple[str, str, tuple[str, ...]]]([("", start, (start,))])
    while pending:
        path, real, left = pending.popleft()
        again = real in scans
        try:
            scan = scans[real] = scans.get(real) or _scan(real)
        except OSError as error:
            yield Walked(path, [], {}, error)
            continue
        prefix, dead = path and f"{path}/", dict(scan.dead_links)
        wanted = (name for name in scan.folders if wants_folder(prefix + name))
        pending.extendleft((prefix + name, os.path.join(real, name), left) for name in wanted)
        for name, target in scan.links.items():
            if any(os.path.join(each, "").startswith(os.path.join(target, "")) for each in (real, *left)):
                dead[name] = LOOP
            elif not again and wants_folder(prefix + name):
                pending.append((prefix + name, target, (*left, real)))
        yield Walked(path, scan.files, dead)


def _scan(path: str) -> _Scan:
    scan = _Scan([], [], {}, {})
    with os.scandir(path) as entries:
        for entry in entries:
            try:
                if entry.is_symlink():
                    entry.stat()
                is_folder = entry.is_dir()
            except OSError as error:
                if isinstance(error, FileNotFoundError | NotADirectoryError) or error.errno == errno.ELOOP:
                    if not entry.name.startswith("."):
                        scan.dead_links[entry.name] = LOOP if error.errno == errno.ELOOP else BROKEN
                    is_folder = False
                else:  # listing it will say what is wrong
                    is_folder = True
            if is_folder and entry.is_symlink():
                scan.links[entry.name] = os.path.realpath(entry.path)
            elif is_folder:
                scan.folders.append(entry.name)
            elif not entry.name.startswith("."):
                scan.files.append(entry.name)
    scan.files.sort()
    scan.folders.sort()
    return scan._replace(links=dict(sorted(scan.links.items())))
