"""Object stores on loopback: moto's S3, and a stand-in that serves a folder as S3, GCS and Azure would.

The stand-in lists, describes and serves ranges on a condition. It checks no signature.
"""

import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from email.utils import formatdate
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.loader.server import serving

BUCKET = "models"
_DENIAL = "<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"
_THEIRS = r"(?i)(AWS|AZURE|BOTO|CLOUDSDK|FSSPEC|GCE|GCS|GOOGLE|IDENTITY|MSI|STORAGE_EMULATOR)|.*_proxy$"


@contextmanager
def pointed_at(url, home):
    """Dummy credentials and this endpoint for every SDK, with no metadata look-up. Import an SDK only inside it."""
    kept = {name: value for name, value in os.environ.items() if not re.match(_THEIRS, name)}
    ours = {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.path.join(home, "cache"),
        "DO_NOT_TRACK": "1",
        "no_proxy": "*",
        "AWS_ENDPOINT_URL": url,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
        "BOTO_CONFIG": os.devnull,
        "STORAGE_EMULATOR_HOST": url,
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": urlsplit(url).netloc,
        "GCE_METADATA_IP": urlsplit(url).netloc,
        "AZURE_STORAGE_CONNECTION_STRING": f"AccountName=dummy;AccountKey=ZHVtbXk=;BlobEndpoint={url}/dummy",
        "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    }
    with mock.patch.dict(os.environ, kept | ours, clear=True):
        yield


class _Store:
    """`denied` is a pattern for the keys that get a 403; a listing's key is "LIST". `sent` counts bodies' bytes."""

    def __init__(self, scheme):
        self.address = f"{scheme}://{BUCKET}"
        self.denied, self.sent, self.asked = None, 0, []

    def upload(self, folder, prefix):
        for file in folder.rglob("*"):
            if file.is_file():
                self.put(f"{prefix}/{file.relative_to(folder).as_posix()}", file.read_bytes())
        return f"{self.address}/{prefix}"

    def _refuses(self, key):
        self.asked.append(key)
        return self.denied and re.fullmatch(self.denied, key)


class _Moto(_Store):
    def put(self, key, data):
        self.backend.put_object(BUCKET, key, data)

    def remove(self, key):
        self.backend.delete_object(BUCKET, key)

    def __call__(self, request, start):
        head = request["REQUEST_METHOD"] == "HEAD"
        if self._refuses(request["PATH_INFO"].partition(f"{BUCKET}/")[2] or "LIST"):
            start("403 Forbidden", [])
            return [] if head else [_DENIAL.encode()]
        body = b"".join(self.app(request, start))
        self.sent += len(body)
        return [body]


@contextmanager
def moto_server(home):
    """moto's S3 with one empty bucket."""
    from werkzeug.serving import WSGIRequestHandler, make_server

    store = _Moto("s3")
    quiet = type("Quiet", (WSGIRequestHandler,), {"log": lambda *_: None})
    server = make_server("127.0.0.1", 0, store, threaded=True, request_handler=quiet)
    with server, pointed_at(f"http://127.0.0.1:{server.server_port}", home):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        store.app, store.backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        store.backend.create_bucket(BUCKET, "us-east-1")
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield store
        finally:
            server.shutdown()
            thread.join()
            store.backend.reset()


class _StandIn(_Store):
    def __init__(self, scheme, root):
        super().__init__(scheme)
        self.scheme, self.root, self._writes = scheme, root / BUCKET, 0
        self.root.mkdir()

    def put(self, key, data):
        (file := self.root / key).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
        self._writes += 1
        os.utime(file, (self._writes, self._writes))

    def remove(self, key):
        (self.root / key).unlink()

    def __call__(self, handler):
        url = urlsplit(handler.path)
        query = dict(parse_qsl(url.query))
        path = r"(?:/download)?/storage/v1/b/([^/]+)/o/?(.*)" if self.scheme == "gs" else r"(?:/dummy)?/([^/]+)/?(.*)"
        bucket, key = map(unquote, re.fullmatch(path, url.path).groups())
        if self._refuses(key or "LIST"):
            denial = json.dumps({"error": {"message": "Access Denied"}}) if self.scheme == "gs" else _DENIAL
            return self._answer(handler, 403, denial, Content_Type="application/xml")
        if bucket != BUCKET or (key and not (self.root / key).is_file()):
            return self._answer(handler, 404, x_ms_error_code="BlobNotFound")
        if not key:
            listing = self._listing(query.get("prefix", ""), query.get("delimiter"))
            return self._answer(handler, 200, listing, Content_Type="application/xml")
        size, tag = self._version(key)
        if query.get("generation", tag) != tag:
            return self._answer(handler, 404)
        if handler.headers.get("If-Match", tag).strip('"') != tag:
            return self._answer(handler, 412, x_ms_error_code="ConditionNotMet")
        if self.scheme == "gs" and "alt" not in query:
            return self._answer(handler, 200, json.dumps({"name": key, "size": str(size), "generation": tag}))
        about = {"ETag": f'"{tag}"', "Last_Modified": formatdate(usegmt=True), "x_ms_blob_type": "BlockBlob"}
        if handler.command == "HEAD":
            return self._answer(handler, 200, Content_Length=size, **about)
        first, last = map(int, re.findall(r"\d+", handler.headers["x-ms-range"] or handler.headers["Range"]))
        with open(self.root / key, "rb") as file:
            file.seek(first)
            data = file.read(last + 1 - first)
        return self._answer(handler, 206, data, Content_Range=f"bytes {first}-{first + len(data) - 1}/{size}", **about)

    def _answer(self, handler, status, body=b"", **headers):
        self.sent += len(body)
        return handler.answer(status, body.encode() if isinstance(body, str) else body, **headers)

    def _version(self, key):
        found = (self.root / key).stat()
        return found.st_size, str(found.st_mtime_ns)

    def _listing(self, prefix, delimiter):
        keys = sorted(each.relative_to(self.root).as_posix() for each in self.root.rglob("*") if each.is_file())
        rests = [key.removeprefix(prefix) for key in keys if key.startswith(prefix)]
        folders = sorted({f"{prefix}{rest.partition('/')[0]}/" for rest in rests if delimiter and "/" in rest})
        files = [(prefix + rest, *self._version(prefix + rest)) for rest in rests if not delimiter or "/" not in rest]
        if self.scheme == "gs":
            items = [{"name": key, "size": str(size), "generation": tag} for key, size, tag in files]
            return json.dumps({"items": items, "prefixes": folders})
        whole, file, folder = _LISTINGS[self.scheme]
        entries = [file.format(escape(key), size, tag) for key, size, tag in files]
        return whole.format("".join([*entries, *(folder.format(escape(each)) for each in folders)]))


_LISTINGS = {
    "s3": (
        "<ListBucketResult>{}</ListBucketResult>",
        '<Contents><Key>{}</Key><Size>{}</Size><ETag>"{}"</ETag></Contents>',
        "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>",
    ),
    "az": (
        f'<EnumerationResults ContainerName="{BUCKET}"><Blobs>{{}}</Blobs><NextMarker/></EnumerationResults>',
        "<Blob><Name>{}</Name><Properties><Content-Length>{}</Content-Length><Etag>{}</Etag>"
        "<BlobType>BlockBlob</BlobType></Properties></Blob>",
        "<BlobPrefix><Name>{}</Name></BlobPrefix>",
    ),
}


@contextmanager
def stand_in(scheme, home):
    """A store whose bucket is the folder `root`, so that it may hold sparse files of any size."""
    with serving(home / "store") as server, pointed_at(server.url, home):
        store = server.intercept = _StandIn(scheme, server.root)
        yield store
    shutil.rmtree(server.root)
