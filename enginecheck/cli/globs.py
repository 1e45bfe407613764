"""Globs for the paths of checkpoints, as ruff reads those for files."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache

from enginecheck.refusals.addresses import without_secrets


def names_of(source: str, folder: str, root: str = "") -> list[str]:
    """The names that a glob may match: the path from `folder`, the whole path or address, and that from `root`."""
    source = without_secrets(source).rstrip("/") or "/"
    start = f"{root.rstrip('/')}/"
    names = [source.removeprefix(start)] if root and source.startswith(start) else []
    if "://" in source or not os.path.lexists(source):
        names += [source, source.removeprefix("hf://")]
    if "://" not in source:
        whole = os.path.abspath(source)
        same_drive = os.path.splitdrive(whole)[0] == os.path.splitdrive(folder)[0]
        names += [whole, *([os.path.relpath(whole, folder)] if same_drive else [])]
    return [name.replace(os.sep, "/") for name in names]


def matches(glob: str, names: Sequence[str]) -> bool:
    """Whether a glob matches one of the names, or a folder above it. Without a slash, it may match any one part."""
    for pattern, anywhere in _patterns(glob):
        for name in names:
            if os.path.isabs(name) != os.path.isabs(pattern):
                continue
            if anywhere and any(fnmatchcase(part, pattern) for part in name.split("/")):
                return True
            if not anywhere and any(fnmatchcase(f"{name}/", each) for each in (pattern, f"{pattern}/*")):
                return True
    return False


@cache
def _patterns(glob: str) -> list[tuple[str, bool]]:
    glob = glob.strip().rstrip("/")
    return [(each if "://" in each else posixpath.normpath(each), "/" not in glob) for each in _alternatives(glob)]


def _alternatives(glob: str) -> Iterator[str]:
    """fnmatch knows neither `{a,b}` nor that `**/` may be no folder at all."""
    if found := re.search(r"\{([^{}]*,[^{}]*)\}|\*\*/", glob):
        for choice in found[1].split(",") if found[1] else ("", "*/"):
            yield from (glob[: found.start()] + choice + rest for rest in _alternatives(glob[found.end() :]))
    else:
        yield glob
