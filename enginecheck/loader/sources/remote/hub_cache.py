"""The cache that huggingface_hub and transformers share, and downloads into it."""

import logging
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self, cast
from urllib.parse import quote

from enginecheck.loader.checkpoint import Progress
from enginecheck.loader.faults import Damaged
from enginecheck.refusals.addresses import without_secrets_in
from enginecheck.refusals.words import shown

COMMIT = r"[0-9a-f]{40}"


def _cache() -> str:
    from huggingface_hub import constants

    return str(constants.HF_HUB_CACHE)


class Repository(NamedTuple):
    """A model repository at the revision that the user named."""

    endpoint: str
    token: str | None
    name: str
    revision: str

    def __repr__(self) -> str:  # without the token
        return self.source("")

    def source(self, path: str) -> str:
        """A path in the repository, as a user would type it."""
        revision = "" if self.revision == "main" else f"@{quote(self.revision, safe='')}"
        return f"hf://{self.name}{revision}/{path}".rstrip("/")

    def _path(self, *parts: str) -> str:
        return os.path.join(_cache(), f"models--{self.name.replace('/', '--')}", *parts)

    def snapshot(self, commit: str) -> str:
        """The folder that holds the cached files of a commit."""
        return self._path("snapshots", commit)

    def cached_commit(self) -> str | None:
        """The commit that the revision named when it was last downloaded."""
        commit = self.revision
        with suppress(OSError, ValueError), open(self._path("refs", self.revision), encoding="ascii") as file:
            commit = file.read(100).strip()
        return commit if re.fullmatch(COMMIT, commit) and self.cached_files(commit) else None

    def cached_files(self, commit: str) -> list[str]:
        """The files of a commit that are in the cache."""
        root = self.snapshot(commit)
        paths = (os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
        return sorted(os.path.relpath(path, root).replace(os.sep, "/") for path in paths if os.path.isfile(path))

    def download(self, commit: str, path: str, progress: Progress | None) -> str:
        """Put a file into the cache, and give its place there."""
        from huggingface_hub import hf_hub_download

        try:
            with _without_log_lines():
                saved = hf_hub_download(
                    self.name,
                    path,
                    revision=commit,
                    cache_dir=_cache(),
                    endpoint=self.endpoint,
                    token=self.token or False,
                    tqdm_class=cast(Any, partial(_Bar, f"Downloading {shown(path)}", progress)),
                )
        except Exception as error:  # of whichever HTTP or Xet library this version of huggingface_hub uses
            why = re.sub(r"\?\S+", "", without_secrets_in(str(error).strip().partition("\n")[0]))
            raise Damaged(
                f"cannot be downloaded: {shown(why or type(error).__name__, 400)}", code="source.network"
            ) from None
        self._remember(commit)
        return str(saved)

    def _remember(self, commit: str) -> None:
        """huggingface_hub was asked for a commit, so it cannot record which branch that is; offline use needs it."""
        if commit == self.revision or self.cached_commit() == commit:
            return
        ref, draft = self._path("refs", self.revision), self._path(f"ref.{os.getpid()}.{threading.get_ident()}")
        with suppress(OSError):
            os.makedirs(os.path.dirname(ref), exist_ok=True)
            with open(draft, "w", encoding="ascii") as file:
                file.write(commit)
            os.replace(draft, ref)


@contextmanager
def _without_log_lines() -> Iterator[None]:
    """huggingface_hub has its own handler, which prints. Only this thread's lines are held back from it."""
    thread = threading.get_ident()

    def from_elsewhere(record: logging.LogRecord) -> bool:
        return record.thread != thread

    handlers = list(logging.getLogger("huggingface_hub").handlers)
    for handler in handlers:
        handler.addFilter(from_elsewhere)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(from_elsewhere)


class _Bar:
    """As much of tqdm as a download uses."""

    def __init__(self, what: str, progress: Progress | None, **options: Any) -> None:
        self._what = what
        # A Xet download has a second bar, for the compressed bytes.
        self._progress = None if options.get("desc", "").lower().endswith("downloading bytes") else progress
        self.total = options.get("total") or 0
        self.n = options.get("initial") or 0

    def update(self, count: float | None = 1) -> None:
        self.n += int(count or 0)
        if self._progress:
            self._progress(self._what, self.n, max(self.total, self.n))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return None

    def __getattr__(self, name: str) -> Any:
        return lambda *_, **__: None  # close, refresh, set_postfix_str and the like only draw
