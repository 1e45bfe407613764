"""From what a user typed to a folder, and perhaps a file in it."""

import os
import re
from contextlib import suppress

from enginecheck.loader.folders import LocalFolder, Place, cannot_read, has_file_ending
from enginecheck.loader.wording import shown
from enginecheck.refusals import CheckpointError

Source = str | os.PathLike[str]

_HUB_ID = r"(?a)(\w[\w.-]*)/(\w[\w.-]*)(@.+)?"


def locate(source: Source) -> Place:
    """Where a source is. What exists on this machine comes first, and a path object is always local."""
    text = os.fsdecode(source)
    if isinstance(source, str) and (address := re.match(r"(?s)([A-Za-z][A-Za-z0-9+]+)://(.*)", text)):
        return _locate_address(address[1].lower(), address[2])
    try:
        if text.startswith("~") and not os.path.lexists(text):
            text = os.path.expanduser(text)
        os.lstat(text)
    except FileNotFoundError as error:
        hub = re.fullmatch(_HUB_ID, text) if isinstance(source, str) else None
        if hub and not os.path.lexists(hub[1]) and not has_file_ending(hub[2]):
            return _locate_address("hf", text)
        hint = f" For a repository on the hub, write hf://{shown(text)}." if hub else ""
        raise CheckpointError(f"{shown(text, 400) or 'An empty path'} {cannot_read(error)}{hint}") from None
    except OSError as error:
        raise CheckpointError(f"{shown(text, 400)} {cannot_read(error)}") from None
    except ValueError:
        raise CheckpointError(f"{shown(text, 400)} is not a valid path.") from None
    if os.path.isdir(text):
        return Place(LocalFolder(_main_snapshot(text)))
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
    if scheme == "ollama":
        from enginecheck.loader.ollama import locate_ollama

        return locate_ollama(rest)
    if scheme not in ("hf", "http", "https"):
        raise CheckpointError(f"{shown(scheme)}:// is no known source. Give a path, hf://, https:// or ollama://.")

    from urllib.parse import urlsplit

    from enginecheck.loader.remote.hub import locate_address, locate_id

    try:
        if scheme == "hf":
            return locate_id(rest)
        url = urlsplit(f"{scheme}://{rest}")
        if not url.hostname or url.port == 0:
            raise ValueError
        return locate_address(url)
    except ValueError:  # its text may quote a password
        raise CheckpointError(f"The {scheme}:// source, or HF_ENDPOINT, is not a valid address.") from None
