"""One HTTP exchange: through the user's proxy, with the system's trusted certificates, and within a deadline."""

import http.client
import io
import os
import socket
import ssl
import time
import urllib.request
from functools import cache
from typing import Any, cast

from enginecheck.loader.faults import Damaged
from enginecheck.refusals.words import shown

_CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


class _Reader(io.RawIOBase):
    """A socket's timeout starts again with every byte, so by itself it never ends an answer that drips."""

    def __init__(self, raw: io.RawIOBase, seconds: float) -> None:
        self._raw = raw
        self.deadline = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int | None:
        if time.monotonic() > self.deadline:
            raise TimeoutError("the server is too slow")
        return self._raw.readinto(buffer)

    def close(self) -> None:
        self._raw.close()
        super().close()


class Response(http.client.HTTPResponse):
    """An answer that has the socket's timeout for all its headers together, and then what `allow` gives it."""

    def __init__(self, sock: socket.socket, *arguments: Any, **options: Any) -> None:
        super().__init__(sock, *arguments, **options)
        self._reader = _Reader(self.fp.detach(), sock.gettimeout() or 0)
        self.fp = io.BufferedReader(self._reader)

    def allow(self, deadline: float) -> None:
        """Let reading go on until this time of `time.monotonic`."""
        self._reader.deadline = deadline


class _Plain(http.client.HTTPConnection):
    response_class = Response


class _Secure(http.client.HTTPSConnection):
    response_class = Response


class _Handler(urllib.request.AbstractHTTPHandler):
    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_Plain, request)

    def https_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        return self.do_open(_Secure, request, context=_tls())


def send(request: urllib.request.Request, timeout: float, direct: bool = False) -> Response:
    """The answer, with its headers read. A `direct` request uses no proxy."""
    # Only these handlers: urllib's others would follow redirects themselves, to other schemes too.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler({} if direct else _proxy(request)))
    opener.add_handler(_Handler())
    return cast(Response, opener.open(request, timeout=timeout))


def _proxy(request: urllib.request.Request) -> dict[str, str]:
    """The proxy for the request's scheme. urllib alone would overlook ALL_PROXY."""
    proxies = urllib.request.getproxies()
    name = request.type if request.type in proxies else "all"
    if name not in proxies or urllib.request.proxy_bypass(request.host):
        return {}
    proxy = proxies[name] if "://" in proxies[name] else f"http://{proxies[name]}"
    if (kind := proxy.partition("://")[0].lower()) not in ("http", "https"):
        raise Damaged(
            f"cannot be fetched: {name.upper()}_PROXY names a {shown(kind)} proxy, and only HTTP proxies are "
            f"supported. Set {request.type.upper()}_PROXY to one, or add the host to NO_PROXY.",
            code="source.network",
        )
    return {request.type: proxy}


def _tls() -> ssl.SSLContext:
    """As in huggingface_hub, certificates that a variable names come before the system's store."""
    if paths := frozenset(filter(os.path.exists, (os.environ.get(name, "") for name in _CERTIFICATES))):
        return _trusting(paths)
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # not shared: it makes one handshake at a time


@cache
def _trusting(paths: frozenset[str]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for path in paths:
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        except OSError:
            name = next(name for name in _CERTIFICATES if os.environ.get(name) == path)
            raise Damaged(
                f"cannot be fetched: {name} names {shown(path)}, which has no PEM certificates.", code="source.network"
            ) from None
    return context
