"""From what a user typed to a folder, and perhaps a file in it."""

import os
import re
from contextlib import suppress

from enginecheck.loader.faults import cannot_read
from enginecheck.loader.filenames import has_file_ending
from enginecheck.loader.sources.folders import LocalFolder, Place
from enginecheck.refusals import CheckpointError, Findings
from enginecheck.refusals.addresses import split_userinfo, without_secrets
from enginecheck.refusals.words import shown

Source = str | os.PathLike[str]

_STORES = ("s3", "gs", "az")
_HUB_ID = r"(?a)(\w[\w.-]*)/(\w[\w.-]*)(@.+|:\w[\w.-]*)?"
_OLLAMA_NAME = r"(?a)\w[\w.-]+:\w[\w.-]*"
_HUB_PAGE = r"(?is)(?:www\.)?(?:hf|huggingface)\.co/(.+/.+)"


class Located(str):
    """A source that is looked up at most once, however often it is opened: the hub is asked for one commit."""

    _given: Source
    _found: Place | CheckpointError | None

    def __new__(cls, source: Source, place: Place | None = None) -> "Located":
        if isinstance(source, Located):
            return source
        self = super().__new__(cls, os.fsdecode(source))
        self._given, self._found = source, place
        return self

    def __reduce__(self) -> tuple[type["Located"], tuple[Source]]:
        return Located, (self._given,)  # another process looks it up for itself

    def __repr__(self) -> str:
        return repr(without_secrets(self))

    def place(self) -> Place:
        """Where it is, with findings that the caller may add to."""
        if self._found is None:
            try:
                self._found = _look_up(self._given)
            except CheckpointError as error:
                self._found = error
        if isinstance(self._found, CheckpointError):
            raise self._found
        findings = Findings()
        findings.extend(self._found.findings or Findings())
        return self._found._replace(findings=findings)


def locate(source: Source) -> Place:
    """Where a source is. What exists on this machine comes first, and a path object is always local."""
    return Located(source).place()


def _look_up(source: Source) -> Place:
    text = os.fsdecode(source)
    if isinstance(source, str) and (address := re.match(r"(?s)([A-Za-z][A-Za-z0-9+]+)://(.*)", text)):
        return _locate_address(address[1].lower(), address[2])
    name = shown(without_secrets(text), 400)
    try:
        if text.startswith("~") and not os.path.lexists(text):
            text = os.path.expanduser(text)
        os.lstat(text)
    except FileNotFoundError as error:
        if isinstance(source, str) and (page := re.fullmatch(_HUB_PAGE, text)):
            return _locate_address("hf.co", page[1])
        hub = re.fullmatch(_HUB_ID, text) if isinstance(source, str) else None
        if hub and not os.path.lexists(hub[1]) and not has_file_ending(hub[2]):
            return _locate_address("hf", text)
        hint = f" For a repository on the hub, write hf://{name}." if hub else ""
        if re.fullmatch(_OLLAMA_NAME, text):
            hint += f" For a model in Ollama's store, write ollama://{name}."
        raise CheckpointError(f"{name or 'An empty path'} {cannot_read(error)}{hint}", code="source.absent") from None
    except OSError as error:
        fault = cannot_read(error)
        raise CheckpointError(f"{name} {fault}", code=fault.code) from None
    except ValueError:
        raise CheckpointError(f"{name} is not a valid path.", code="source.address") from None
    if os.path.isdir(text):
        return Place(LocalFolder(_main_snapshot(text)))
    if "manifests" in text:
        from enginecheck.loader.sources.ollama import locate_manifest

        if model := locate_manifest(text):
            return model
    folder, file = os.path.split(text)
    return Place(LocalFolder(folder, file), file)


def _main_snapshot(path: str) -> str:
    """A repository's folder in the hub cache stands for its main branch."""
    if os.path.basename(os.path.abspath(path)).startswith("models--"):
        with suppress(CheckpointError):
            commit = (LocalFolder(path).read("refs/main", 100) or b"").strip()
            if re.fullmatch(rb"[0-9a-f]{40}", commit):
                return os.path.join(path, "snapshots", commit.decode())
    return path


def _locate_address(scheme: str, rest: str) -> Place:
    userinfo, address, ambiguous = split_userinfo(rest)
    name = shown(without_secrets(f"{scheme}://{rest}"), 400)
    if scheme in _STORES and (userinfo is not None or re.search("[?#]", rest)):
        raise CheckpointError(
            f"{name} was given with a user, a query or a #, which {scheme}:// does not take. Write "
            f"{scheme}://bucket/path; credentials and the endpoint come from the environment.",
            code="source.address",
        )
    if scheme in _STORES:
        from enginecheck.loader.sources.remote.buckets import locate_bucket

        return locate_bucket(scheme, rest)
    if scheme in ("hf", "ollama") and (userinfo is not None or "?" in rest):
        raise CheckpointError(
            f"{name} was given with a password or a query, which {scheme}:// does not take.", code="source.address"
        )
    if scheme == "ollama":
        from enginecheck.loader.sources.ollama import locate_ollama

        return locate_ollama(rest)
    if scheme not in ("hf", "hf.co", "http", "https"):
        raise CheckpointError(
            f"{shown(scheme)}:// is no known source. Give a path, hf://, https://, s3://, gs://, az:// or ollama://.",
            code="source.address",
        )

    if ambiguous:
        raise CheckpointError(
            f"{name} is ambiguous: it is not clear where its password ends. "
            "Write / ? # @ in a password as %2F %3F %23 %40, and @ after the host as %40.",
            code="source.address",
        )

    from urllib.parse import quote, urlsplit

    from enginecheck.loader.sources.remote.hub import locate_address, locate_id, locate_page

    try:
        if scheme == "hf":
            return locate_id(rest)
        if scheme == "hf.co":
            return locate_page(rest)
        credentials = "" if userinfo is None else f"{quote(userinfo, safe=':%')}@"
        url = urlsplit(f"{scheme}://{credentials}{address}")
        if not url.hostname or url.port == 0:
            raise ValueError
        return locate_address(url)
    except ValueError:  # its text may quote a password
        raise CheckpointError(
            f"The {scheme.removesuffix('.co')}:// source, or HF_ENDPOINT, is not a valid address.",
            code="source.address",
        ) from None
