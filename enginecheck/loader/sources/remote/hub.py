"""A model repository on the Hugging Face hub, pinned to one commit and backed by the hub's own cache."""

import os
import re
from collections.abc import Sequence
from urllib.parse import SplitResult, quote

from enginecheck.loader import limits
from enginecheck.loader.checkpoint import Progress
from enginecheck.loader.faults import Damaged
from enginecheck.loader.filenames import has_file_ending, is_inside
from enginecheck.loader.jsontext import parse_object
from enginecheck.loader.sources.folders import HEAD, FileStart, LocalFolder, Place
from enginecheck.loader.sources.remote.hub_cache import COMMIT, Repository
from enginecheck.loader.sources.remote.hub_names import HubName, parse_id, parse_page, tagged_file
from enginecheck.loader.sources.remote.urls import WebFolder, locate_url
from enginecheck.loader.sources.remote.web import TIMEOUT, Client, Rejected, Unreachable, origin
from enginecheck.refusals import CheckpointError, Findings
from enginecheck.refusals.addresses import without_secrets, without_secrets_in
from enginecheck.refusals.words import shown

_PUBLIC = "https://huggingface.co"
_LOG_IN = "If the repository is private or gated, get access and run `hf auth login`, or set HF_TOKEN."


class _NoAccess(Damaged):
    """The hub does not let this user see the repository, or its files."""


def _endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or _PUBLIC).rstrip("/")


def _token() -> str | None:
    from huggingface_hub import constants, get_token

    try:
        return None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    except Exception as error:  # of a token exchange, in whichever HTTP library huggingface_hub uses
        if isinstance(error, OSError | ValueError) and not os.environ.get("HF_OIDC_RESOURCE"):
            return None  # the token's file cannot be read, and a public repository needs none
        why = shown(without_secrets_in(str(error).strip().partition("\n")[0]) or type(error).__name__, 400).rstrip(".")
        remedy = "Mend the login, or set HF_HUB_DISABLE_IMPLICIT_TOKEN=1 for a public repository."
        raise _NoAccess(
            f"cannot be fetched: huggingface_hub could not get a token ({why}). {remedy}", code="source.denied"
        ) from None


def locate_id(text: str) -> Place:
    """What follows `hf://`."""
    return _locate(_endpoint(), parse_id(text))


def locate_page(path: str) -> Place:
    """What follows `hf.co/`, which names the configured hub as `hf://` does."""
    path = re.split(r"[?#]", path, maxsplit=1)[0]
    return _locate(_endpoint(), parse_page(path) or parse_id(path))


def locate_address(url: SplitResult) -> Place:
    """An http(s) URL, which may be one of the hub's."""
    address = f"{url.scheme}://{url.netloc}{url.path}"
    address = re.sub(r"^https://(hf\.co|www\.huggingface\.co)/", f"{_PUBLIC}/", address)
    for endpoint in (_endpoint(), _PUBLIC):
        if address.startswith(f"{endpoint}/") and (found := parse_page(address.removeprefix(f"{endpoint}/"))):
            return _locate(endpoint, found)
    try:
        token = _token() if origin(url.geturl()) == origin(_endpoint()) else None
    except _NoAccess as fault:
        raise CheckpointError(f"{shown(without_secrets(address))} {fault}", code=fault.code) from None
    return locate_url(url, f"Bearer {token}" if token else None)


def _locate(endpoint: str, named: HubName) -> Place:
    from huggingface_hub import constants

    path, client = named.path.strip("/"), Client(None, max(TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT))
    repository = Repository(endpoint, None, named.name, named.revision)
    source = shown(repository.source(path) + (f":{named.tag}" if named.tag else ""))
    if not is_inside(named.revision) or (path and not is_inside(path)):
        raise CheckpointError(f"{source} leads outside the repository.", code="source.address")
    cached, findings, failure = repository.cached_commit(), Findings(), None
    try:
        if constants.HF_HUB_OFFLINE:
            raise Unreachable("cannot be fetched: HF_HUB_OFFLINE is set.", code="source.network")
        # The token belongs to the configured hub, even where that is not the public one.
        if origin(endpoint) == origin(_endpoint()) and (token := _token()):
            repository, client = repository._replace(token=token), client._replace(authorization=f"Bearer {token}")
        # With a copy at hand, neither a silent network nor a rate limit is worth a long wait.
        asker = client._replace(timeout=TIMEOUT, patience=0) if cached else client
        commit, listing = _pin(repository, asker, path, bool(cached))
    except Damaged as fault:
        if not cached or not isinstance(fault, Unreachable | _NoAccess):
            raise CheckpointError(f"{source} {fault}", code=fault.code) from None
        commit, listing, failure = cached, repository.cached_files(cached), fault
        why = "the hub gave no access" if isinstance(fault, _NoAccess) else "the hub was not reached"
        findings.note("file.offline", f"{why}; the cached commit {cached[:12]} was checked")

    if named.tag:
        try:
            path = tagged_file(named.tag, listing)
        except Damaged as fault:
            offline = f"{failure} Its copy in the hub cache " if failure else ""
            raise CheckpointError(f"{source} {offline}{fault}", code=fault.code) from None
    if listing is None:
        is_file = has_file_ending(path)
    else:
        is_file = bool(path) and not any(each.startswith(f"{path}/") for each in listing)
    parent, _, file = path.rpartition("/") if is_file else (path, "", "")
    folder = HubFolder(repository, commit, f"{parent}/" if parent else "", listing, client)
    if failure:
        folder.go_offline(failure, file)
    return Place(folder, file, findings=findings)


def _pin(repository: Repository, client: Client, path: str, cached: bool) -> tuple[str, list[str] | None]:
    """The commit that the revision names now, and its files. Some mirrors serve only files, and cannot list them."""
    endpoint, _, name, revision = repository
    quoted = quote(revision, safe="")
    try:
        info = parse_object(client.whole(f"{endpoint}/api/models/{name}/revision/{quoted}", limits.CONFIG).decode())
        commit, listing = info["sha"], sorted(filter(is_inside, (str(each["rfilename"]) for each in info["siblings"])))
        if re.fullmatch(COMMIT, commit):
            # Anyone may list a gated repository, and read its card. If its files are denied, the cache has to do.
            if cached and info.get("gated") and (probe := next(filter(has_file_ending, listing), None)):
                _commit_of(client, f"{endpoint}/{name}/resolve/{commit}/{quote(probe)}")
            return commit, listing
    except (Rejected, ValueError, KeyError, TypeError):
        pass
    probe = quote(path if has_file_ending(path) else f"{path}/config.json".lstrip("/"))
    return _commit_of(client, f"{endpoint}/{name}/resolve/{quoted}/{probe}") or revision, None


def _commit_of(client: Client, url: str) -> str | None:
    """The commit that a file is served from, if the hub tells."""
    try:
        commit = client.first_header(url, "X-Repo-Commit") or ""
    except Rejected as rejection:
        if rejection.status in (405, 501):
            return None
        # A private repository is not found by a user who is logged in and has no access.
        denied = rejection.denied or rejection.hub_code == "RepoNotFound"
        raise (_NoAccess if denied else Damaged)(
            f"was not found: no such file here, and no such repository, revision or file on the hub, or access "
            f"is denied ({rejection.answer}). {_LOG_IN}",
            code=rejection.code,
        ) from None
    return commit if re.fullmatch(COMMIT, commit) else None


class HubFolder(WebFolder):
    """One folder of one commit. A file that is in the cache is read from there."""

    def __init__(
        self, repository: Repository, commit: str, prefix: str, listing: Sequence[str] | None, client: Client
    ) -> None:
        root = f"{repository.endpoint}/{repository.name}/resolve/{quote(commit, safe='')}/"
        super().__init__(root + quote(prefix), client)
        self.label = f"{repository.name.partition('/')[2]}/{prefix}".rstrip("/")
        self._repository = repository
        self._commit = commit
        self._prefix = prefix
        self._cache = LocalFolder(os.path.join(repository.snapshot(commit), prefix))
        self._listing = listing and [name.removeprefix(prefix) for name in listing if name.startswith(prefix)]
        self._failure: Damaged | None = None
        self._needed: tuple[str, ...] = ()
        self._only_read: list[str] = []

    def go_offline(self, failure: Damaged, given: str) -> None:
        """The listing is the cache's, so a file that the verdict rests on may exist though it is not listed."""
        self._failure = failure
        self._needed = (given, "config.json")

    def where(self, name: str) -> str:
        return self._repository.source(self._prefix + name)

    def identity(self, name: str) -> object:
        return self._cache.identity(name)

    def on_disk(self) -> str | None:
        return self._cache.on_disk()

    def error(self, name: str, fault: object, code: str = "source.damaged") -> CheckpointError:
        if self._failure and not name:  # what the folder seems to lack may only be missing from the cache
            fault = Damaged(f"{self._failure} Its copy in the hub cache {fault}", code=self._failure.code)
        return super().error(name, fault, code)

    def names(self) -> Sequence[str] | None:
        return self._listing

    def below(self, path: str) -> "HubFolder":
        prefix = f"{self._prefix}{path}/" if path else self._prefix
        listing = self._listing and [self._prefix + name for name in self._listing]
        folder = HubFolder(self._repository, self._commit, prefix, listing, self._client)
        if self._failure:
            folder.go_offline(self._failure, "")
        return folder

    def exists(self, name: str) -> bool:
        if self._listing is not None:
            return name in self._listing
        return self._cache.exists(name) or super().exists(name)

    def head(self, name: str, size: int = HEAD) -> FileStart | None:
        if self._cache.exists(name):
            return self._cache.head(name, size)
        return super().head(name, size) if self._may_fetch(name) else None

    def read(self, name: str, most: int = limits.SMALL_FILE) -> bytes | None:
        if self._cache.exists(name):
            return self._cache.read(name, most)
        data = super().read(name, most) if self._may_fetch(name) else None
        if data is not None:
            self._only_read.append(name)
            self._keep_what_was_read()
        return data

    def read_range(self, name: str, offset: int, size: int) -> bytes:
        if self._cache.exists(name):
            return self._cache.read_range(name, offset, size)
        return super().read_range(name, offset, size)

    def local_path(self, name: str, progress: Progress | None = None) -> str:
        if self._cache.exists(name):
            self._downloads[name] = self._cache.local_path(name)
        elif not self._may_fetch(name):
            raise self.error(name, "cannot be read: no such file.", code="source.absent")
        elif not re.fullmatch(COMMIT, self._commit):  # the hub's cache has no place for an unknown commit
            return super().local_path(name, progress)
        else:
            with self.blaming(name):
                self._downloads[name] = self._repository.download(self._commit, self._prefix + name, progress)
        self._keep_what_was_read()
        return self._downloads[name]

    def _keep_what_was_read(self) -> None:
        """A check writes nothing. Once weights are kept, so are config and tokenizer, for the next load offline."""
        while self._downloads and self._only_read and re.fullmatch(COMMIT, self._commit):
            try:
                self._repository.download(self._commit, self._prefix + self._only_read.pop(), None)
            except (Damaged, IndexError):  # we have its content already; or another thread took the last one
                return

    def _may_fetch(self, name: str) -> bool:
        if self._failure and (name in self._needed or name.endswith((".safetensors", ".gguf"))):
            raise self.error(name, f"is not in the hub cache, and {self._failure}", self._failure.code)
        return self._listing is None or name in self._listing

    def _denied(self, rejection: Rejected, *, needed: bool) -> None:
        raise Damaged(f"{rejection} {_LOG_IN}", code=rejection.code)
