"""S3, Google Cloud Storage and Azure Blob Storage through fsspec, which finds credentials and endpoints as the SDKs do.

fsspec lists them alike. Each has its own way to read one version of an object, and to say that access is denied.
"""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from threading import Lock
from typing import Any, ClassVar

from enginecheck.loader.faults import Damaged
from enginecheck.loader.sources.remote.downloads import Version
from enginecheck.refusals.addresses import without_secrets_in
from enginecheck.refusals.words import shown

_FRESH = {"use_listings_cache": False, "skip_instance_cache": True}
_SETTINGS = ("AWS_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR_HOST")
_SILENCE = 20  # seconds
_ATTEMPTS = 3
_CONNECTING = Lock()


class Store(ABC):
    """A connection. A path is `bucket/key`, and every fault is a `Damaged`."""

    scheme: ClassVar[str]
    extra: ClassVar[str]
    tag: ClassVar[str]  # the field of a listing that names an object's content
    log_in: ClassVar[str]
    loggers: ClassVar[tuple[str, ...]] = ()

    def __init__(self) -> None:
        for name in self.loggers:  # without a handler, what they log is printed, with tracebacks
            logging.getLogger(name).addHandler(logging.NullHandler())
        try:
            self._files = self._connect()
        except ImportError as error:
            raise Damaged(
                f"cannot be read without the extra `{self.extra}` ({_reason(error)}). "
                f'Install it with `pip install "enginecheck[{self.extra}]"`.',
                code="source.extra",
            ) from None
        except Exception as error:
            raise self._denied(error) from None

    def stat(self, path: str) -> Version | None:
        """An object's present version; None if there is no such object."""
        with self._asking():
            try:
                info = self._files.info(path)
            except FileNotFoundError:
                return None
        return self._version(info) if info["type"] == "file" else None

    def listing(self, path: str, deep: bool = False) -> dict[str, Version]:
        """The objects directly under a prefix, or at any depth, by the rest of their keys."""
        with self._asking():
            try:
                infos = self._files.find(path, detail=True).values() if deep else self._files.ls(path, detail=True)
            except FileNotFoundError:
                return {}
        inside = (info for info in infos if info["name"].startswith(f"{path}/"))
        # A folder is kept as its name and a slash, as consoles store an empty one.
        return {info["name"][len(path) + 1 :] + "/" * (info["type"] != "file"): self._version(info) for info in inside}

    def read(self, path: str, version: Version, offset: int, size: int) -> bytes:
        """Bytes that lie within that version of an object."""
        bucket, _, key = path.partition("/")
        with self._asking():
            data = self._read(bucket, key, version.tag, offset, size)
        if len(data) != size:
            raise _other_bytes()
        return data

    def absent(self) -> Damaged:
        """The fault of an address at which nothing was found."""
        return Damaged("cannot be read: no such bucket, object or prefix.", code="source.absent")

    def _version(self, info: Mapping[str, Any]) -> Version:
        return Version(int(info.get("size") or 0), str(info.get(self.tag) or ""))

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Damaged:
            raise
        except Exception as error:  # of the SDK, or of whichever HTTP library it uses
            status = 404 if isinstance(error, FileNotFoundError) else self._status(error)
            if status in (401, 403):
                raise self._denied(error) from None
            if status in (404, 412, 416):  # of a version that was listed
                raise _changed() from None
            raise Damaged(f"cannot be fetched: {_reason(error)}.", code="source.network") from None

    def _denied(self, error: Exception) -> Damaged:
        return Damaged(f"cannot be fetched: access is denied ({_reason(error)}). {self.log_in}", code="source.denied")

    @abstractmethod
    def _connect(self) -> Any:
        """The fsspec file system."""

    @abstractmethod
    def _read(self, bucket: str, key: str, tag: str, offset: int, size: int) -> bytes:
        """A range, on the condition that the object still has this tag."""

    @abstractmethod
    def _status(self, error: Exception) -> int | None:
        """The HTTP status behind an error; 401 also where the SDK got no credentials."""


class _S3(Store):
    scheme, extra, tag = "s3", "s3", "ETag"
    loggers = ("s3fs", "aiobotocore")
    log_in = "It takes AWS credentials with s3:ListBucket and s3:GetObject, or FSSPEC_S3_ANON=true for a public bucket."

    def _connect(self) -> Any:
        from s3fs import S3FileSystem

        files = S3FileSystem(**_FRESH)
        files.connect()  # now, and not by several threads at once
        return files

    def _read(self, bucket: str, key: str, tag: str, offset: int, size: int) -> bytes:
        from fsspec.asyn import sync

        # Unlike a version id, an ETag needs no versioned bucket and no further permission.
        asked = {"Bucket": bucket, "Key": key, "Range": f"bytes={offset}-{offset + size - 1}"}
        left = _ATTEMPTS
        while True:
            answer = self._files.call_s3("get_object", **asked, **({"IfMatch": tag} if tag else {}))
            try:
                if tag and answer.get("ETag", tag).strip('"') != tag.strip('"'):  # a store that ignores the condition
                    raise _changed()
                if answer.get("ContentLength", size) != size:
                    raise _other_bytes()
                return bytes(sync(self._files.loop, answer["Body"].read))
            except Exception as error:  # the SDK repeats a request, but not a body that broke off
                if isinstance(error, Damaged) or not (left := left - 1):
                    raise
            finally:
                self._files.loop.call_soon_threadsafe(answer["Body"].close)

    def _status(self, error: Exception) -> int | None:
        from botocore import exceptions as sdk

        no_login = sdk.NoCredentialsError, sdk.CredentialRetrievalError, sdk.TokenRetrievalError, sdk.SSOError
        answer = getattr(error.__cause__, "response", None) or {}
        if isinstance(error, (PermissionError, *no_login)) or "Token" in answer.get("Error", {}).get("Code", ""):
            return 401
        status: int | None = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return status


class _Google(Store):
    scheme, extra, tag = "gs", "gcs", "generation"
    loggers = ("gcsfs",)
    log_in = (
        "It takes storage.objects.list and storage.objects.get: run `gcloud auth application-default login`, "
        "or set GOOGLE_APPLICATION_CREDENTIALS."
    )

    def _connect(self) -> Any:
        from aiohttp import ClientTimeout
        from gcsfs.core import GCSFileSystem  # the package's default class also asks for each bucket's layout

        return GCSFileSystem(requests_timeout=ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE), **_FRESH)

    def _read(self, bucket: str, key: str, tag: str, offset: int, size: int) -> bytes:
        return bytes(self._files.cat_file(f"{bucket}/{key}", offset, offset + size, generation=tag or None))

    def _status(self, error: Exception) -> int | None:
        from google.auth.exceptions import GoogleAuthError, TransportError

        if isinstance(error, GoogleAuthError) and not isinstance(error, TransportError):
            return 401
        return 403 if str(error).startswith("Forbidden") else getattr(error, "code", None)


class _Azure(Store):
    scheme, extra, tag = "az", "azure", "etag"
    loggers = ("azure", "adlfs")
    log_in = (
        "It takes AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with a key, a SAS token or a login "
        "that may list and read blobs."
    )

    def absent(self) -> Damaged:
        if not self._files.anon:
            return super().absent()
        return self._denied(PermissionError("without a login, Azure does not tell a private container from none"))

    def _connect(self) -> Any:
        from adlfs import AzureBlobFileSystem

        return AzureBlobFileSystem(**_FRESH)

    def _read(self, bucket: str, key: str, tag: str, offset: int, size: int) -> bytes:
        from azure.core import MatchConditions
        from fsspec.asyn import sync

        async def read() -> bytes:
            blob = self._files.service_client.get_blob_client(bucket, key)
            condition = {"etag": tag, "match_condition": MatchConditions.IfNotModified} if tag else {}
            return bytes(await (await blob.download_blob(offset, size, read_timeout=_SILENCE, **condition)).readall())

        return bytes(sync(self._files.loop, read))

    def _status(self, error: Exception) -> int | None:
        from azure.core.exceptions import ClientAuthenticationError

        if (
            isinstance(error, ClientAuthenticationError)
            or getattr(error, "error_code", "") == "PublicAccessNotPermitted"
        ):
            return 401
        return getattr(error, "status_code", None)


_STORES: dict[str, type[Store]] = {"s3": _S3, "gs": _Google, "az": _Azure}


def connect(scheme: str) -> Store:
    """The store behind a scheme. Finding credentials is slow, so it is done once for a process and its environment."""
    settings = frozenset(each for each in os.environ.items() if each[0].startswith(_SETTINGS))
    with _CONNECTING:
        return _connected(scheme, os.getpid(), settings)


@lru_cache(8)
def _connected(scheme: str, *_: object) -> Store:
    return _STORES[scheme]()


def _reason(error: Exception) -> str:
    """The SDK's own words. Its later lines hold request ids, and what was signed."""
    text = (error.strerror if isinstance(error, OSError) else None) or str(error)
    lines = text.strip().splitlines() or [type(error).__name__]
    line = lines[1] if text.startswith("Forbidden: ") and lines[1:] else lines[0]  # gcsfs puts the path first
    return shown(without_secrets_in(line), 300).rstrip(". ")


def _changed() -> Damaged:
    return Damaged("was replaced or removed while it was being read. Try again.", code="source.changed")


def _other_bytes() -> Damaged:
    return Damaged(
        "cannot be checked from here: its store gives other bytes than were asked for. If it is stored with a "
        "Content-Encoding, upload it uncompressed.",
        code="source.network",
    )
