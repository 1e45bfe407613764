"""Where the base is that a LoRA adapter names: at that path, elsewhere in the tree, or on the hub."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from functools import cached_property

from enginecheck.loader import limits
from enginecheck.loader.adapters import ADAPTER_CONFIG
from enginecheck.loader.discovery.search import Found
from enginecheck.loader.jsontext import parse_file
from enginecheck.loader.sources.folders import Folder, LocalFolder
from enginecheck.loader.sources.locating import locate
from enginecheck.refusals import Findings
from enginecheck.refusals.addresses import without_secrets
from enginecheck.refusals.words import listed, shown

_HUB_ID = r"(?a)\w[\w.-]*/\w[\w.-]*"
_SNAPSHOT = r"models--([^/]+?)--([^/]+)/snapshots/([^/]+)"
_REMEDY = "Give its base with --base, or with `base` in the settings for its path."


class Bases:
    """Finds bases among the checkpoints of a tree, which `found` is asked for only if it comes to that."""

    def __init__(self, found: Callable[[], Iterable[Found]], roots: Iterable[str] = ()) -> None:
        self._found, self._roots = found, [*roots, os.curdir]

    def of(self, adapter: str) -> str:
        """The base's source. Raises CheckpointError. No address in an adapter's config is asked, only the hub."""
        folder = locate(adapter).folder
        with folder.blaming(ADAPTER_CONFIG):
            config = parse_file(folder.read(ADAPTER_CONFIG, limits.CONFIG) or b"", ADAPTER_CONFIG, Findings())
        named, revision = config.get("base_model_name_or_path"), config.get("revision")
        if not isinstance(named, str) or not (named := named.strip()) or not named.isprintable():
            raise folder.error("", f"is a LoRA adapter that names no base. {_REMEDY}", code="source.absent")
        if path := self._at_path(folder, named):
            return path
        alike = self._by_name(named if "://" in named or not named.startswith("..") else _beside(adapter, named))
        revision = revision if isinstance(revision, str) and revision != "main" else ""
        if re.fullmatch(_HUB_ID, named):
            alike = [each for each in alike if _may_be(each, named, revision)]
        alike = [each for each in alike if len(alike) > 1 and _is_main(each)] or alike
        if len(alike) == 1:
            return alike[0]
        if re.fullmatch(_HUB_ID, named) and (not alike or all(re.search(_SNAPSHOT, each) for each in alike)):
            return f"hf://{named}" + (revision and f"@{revision}")
        where = f"could be any of {listed(alike, 3)}" if alike else "is neither at that path nor in the tree"
        raise folder.error(
            "",
            f"is a LoRA adapter whose base, {shown(without_secrets(named))}, {where}. {_REMEDY}",
            code="source.ambiguous" if alike else "source.absent",
        )

    def _at_path(self, folder: Folder, named: str) -> str | None:
        if not isinstance(folder, LocalFolder) or "://" in named or named.startswith(("//", "\\\\")):
            return None
        paths = (os.path.normpath(os.path.join(start, named)) for start in (folder.where(""), *self._roots))
        return next((path for path in paths if os.path.isfile(os.path.join(path, "config.json"))), None)

    def _by_name(self, named: str) -> list[str]:
        """The checkpoints whose paths end most like the name."""
        return next((self._endings[ending] for ending in _endings(named) if ending in self._endings), [])

    @cached_property
    def _endings(self) -> dict[str, list[str]]:
        sources: dict[str, list[str]] = {}
        seen: set[tuple[str, object]] = set()
        for each in self._found():
            for ending in () if each.is_adapter or each.error else _endings(each.source):
                if (ending, each.identity) not in seen:
                    seen.add((ending, each.identity))
                    sources.setdefault(ending, []).append(each.source)
        return sources


def _beside(adapter: str, named: str) -> str:
    return posixpath.normpath(posixpath.join(adapter, named))


def _endings(path: str) -> list[str]:
    """A path's last parts, the longest first. `org--name` and a snapshot in the hub's cache end as `org/name` does."""
    path = path.replace("\\", "/").rstrip("/")
    endings = [snapshot[0] for snapshot in re.finditer(f"{_SNAPSHOT}.*", path)]
    parts = re.split(r"/+|--", re.sub(_SNAPSHOT, r"\1/\2", path))
    return [each.casefold() for each in (*endings, *("/".join(parts[start:]) for start in range(len(parts))))]


def _may_be(source: str, repository: str, revision: str) -> bool:
    """Only a snapshot in the hub's cache shows which repository and commit it is."""
    found = re.search(_SNAPSHOT, source.replace(os.sep, "/"))
    return not found or (f"{found[1]}/{found[2]}".casefold() == repository.casefold() and found[3].startswith(revision))


def _is_main(source: str) -> bool:
    snapshot = re.search(_SNAPSHOT, source.replace(os.sep, "/"))
    if not snapshot or "://" in source:
        return False
    repository = source[: snapshot.end(2)]
    return os.path.basename(locate(repository).folder.where("")) == snapshot[3]
