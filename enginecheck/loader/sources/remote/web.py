"""HTTP with retries, in which no answer is read further than was asked and credentials stay with their host."""

import base64
import http.client
import re
import socket
import ssl
import string
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar
from urllib.error import URLError
from urllib.parse import quote, unquote, urljoin, urlsplit

from enginecheck.loader import limits
from enginecheck.loader.faults import Damaged
from enginecheck.loader.sources.remote.connections import Response, send
from enginecheck.loader.sources.remote.downloads import Version
from enginecheck.refusals.addresses import without_secrets_in
from enginecheck.refusals.words import shown
from enginecheck.version import __version__

T = TypeVar("T")

TIMEOUT = 20.0  # seconds of silence, and for all the headers of an answer
PAUSES = (0.2, 0.5, 1.0, 2.0)  # between attempts
_LONGEST_PAUSE = 30.0
RATE_WINDOW = 310.0  # the hub counts requests in windows of five minutes
_SLOWEST = 4096  # bytes a second; a server that drips would otherwise hold us for ever
_REDIRECTS = 10
_TRANSIENT = {408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}


class Unreachable(Damaged):
    """The network or the server failed."""


class Rejected(Damaged):
    """The server answered with an error that another attempt would not mend."""

    def __init__(self, response: Response) -> None:
        self.status = response.status
        self.denied = self.status in (401, 403)
        self.hub_code = response.headers.get("X-Error-Code")
        said = response.headers.get("X-Error-Message") or response.reason
        self.answer = f"HTTP {self.status} {shown(without_secrets_in(said))}".strip().rstrip(".")
        code = "source.denied" if self.denied else "source.absent" if self.status in (404, 410) else "source.network"
        super().__init__(
            f"cannot be fetched: {'access is denied' if self.denied else 'an error'} ({self.answer}).", code=code
        )


class _Transient(Exception):
    def __init__(self, why: str, pause: float = 0) -> None:
        super().__init__(why)
        self.pause = pause


class _RateLimited(Exception):
    def __init__(self, seconds: int) -> None:
        self.seconds = seconds  # until the limit is reset


def origin(url: str) -> tuple[str, str | None, int | None]:
    """Scheme, host and port."""
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or {"http": 80, "https": 443}.get(parts.scheme)


def split_login(url: str) -> tuple[str, str | None]:
    """A URL without its `user:password@`, and those as basic authentication."""
    parts = urlsplit(url)
    if parts.username is None:
        return url, None
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode(errors="replace")
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), f"Basic {base64.b64encode(pair).decode()}"


class Client(NamedTuple):
    """`authorization` goes to the origin of the URL that was asked for, and never follows a redirect away from it."""

    authorization: str | None = None
    timeout: float = TIMEOUT
    patience: float = RATE_WINDOW  # the seconds that a request may wait for a rate limit's reset

    def request(self, url: str, use: Callable[[Response], T], span: str | None = None) -> T:
        """What `use` makes of a successful answer. A transient fault, also one inside `use`, starts it again."""
        return self._retry(lambda: self._attempt("GET", url, span, use))

    def first_header(self, url: str, name: str) -> str | None:
        """A header of the origin's own answer to HEAD, even where that is a redirect to another host."""
        return self._retry(lambda: self._attempt("HEAD", url, None, lambda response: response.headers.get(name)))

    def whole(self, url: str, most: int) -> bytes:
        """A body of at most `most` bytes."""

        def use(response: Response) -> bytes:
            if (response.length or 0) > most or len(data := b"".join(self._chunks(response, most + 1))) > most:
                raise Damaged(f"is over the limit of {most:,} bytes for such a file.", code="source.limit")
            return data

        return self.request(url, use)

    def part(self, url: str, offset: int, size: int) -> tuple[bytes, Version]:
        """Some bytes from `offset`: `size` of them, unless the file ends or the server gives less at a time."""

        def use(response: Response) -> tuple[bytes, Version]:
            start, total = _extent(response, offset)
            if offset - start > limits.UNRANGED:
                raise Damaged(
                    "cannot be checked from here: its server ignores range requests. Download it first.",
                    code="source.network",
                )
            # A body of unknown length is measured by reading it, if it is small.
            wanted = offset - start + size if total is not None else limits.UNRANGED + 1
            data = b"".join(self._chunks(response, wanted))
            if total is None and (start or len(data) == wanted):
                raise Damaged(
                    "cannot be checked from here: its server gives neither ranges nor a size. Download it.",
                    code="source.network",
                )
            return data[offset - start :][:size], Version(len(data) if total is None else total, _tag(response))

        return self.request(url, use, f"{offset}-{offset + size - 1}")

    def stream(self, url: str, version: Version, write: Callable[[bytes], object]) -> None:
        """Pass on a whole file, going on from where a fault broke it off."""
        done = 0

        def use(response: Response) -> None:
            nonlocal done
            position, total = _extent(response, done)
            require_same(version, Version(version.size if total is None else total, _tag(response)))
            before = done
            try:
                for chunk in self._chunks(response, version.size - position):
                    write(chunk[max(done - position, 0) :])
                    position += len(chunk)
                    done = max(done, position)
            except (OSError, http.client.HTTPException, _Transient):
                if done - before < limits.MIB:  # real progress earns a fresh set of attempts
                    raise
            if done == before:
                raise _Transient("the answer broke off")

        while done < version.size:
            self._retry(lambda: self._attempt("GET", url, f"{done}-", use))

    def _retry(self, attempt: Callable[[], T]) -> T:
        pauses, started, patience = iter(PAUSES), time.monotonic(), self.patience
        while True:
            try:
                return attempt()
            except _RateLimited as limited:
                wait = limited.seconds + 1  # the server rounds down
                if wait > patience or next(pauses, None) is None:
                    why = f"the server's rate limit is reached (HTTP 429). Try again in {wait:,} s."
                    raise Unreachable(f"cannot be fetched: {why}", code="source.network") from None
                time.sleep(wait)
                started, patience = time.monotonic(), patience - wait
            except (OSError, http.client.HTTPException, _Transient) as error:
                cause = error.reason if isinstance(error, URLError) else error
                untrusted = isinstance(cause, ssl.SSLCertVerificationError)
                lasting = untrusted or (isinstance(cause, socket.gaierror) and cause.errno != socket.EAI_AGAIN)
                pause = next(pauses, None)
                if lasting or pause is None or time.monotonic() - started > 2 * self.timeout:
                    why = shown(getattr(cause, "strerror", None) or str(cause) or type(cause).__name__)
                    remedy = "If you trust its issuer, name it in SSL_CERT_FILE" if untrusted else "Try again later"
                    raise Unreachable(
                        f"cannot be fetched: network failure ({why}). {remedy}.", code="source.network"
                    ) from None
                time.sleep(max(pause, min(getattr(error, "pause", 0), _LONGEST_PAUSE)))

    def _attempt(self, method: str, url: str, span: str | None, use: Callable[[Response], T]) -> T:
        headers = {"User-Agent": f"enginecheck/{__version__}", "Accept-Encoding": "identity"}
        if span:
            headers["Range"] = f"bytes={span}"
        url, login = split_login(url)  # a mirror's, from HF_ENDPOINT
        if authorization := login or self.authorization:
            headers["Authorization"] = authorization
        for _ in range(_REDIRECTS):
            with self._send(method, url, headers) as response:
                if response.status not in (301, 302, 303, 307, 308):
                    _require_success(response)
                    return use(response)
                following = _redirected(url, response.headers.get("Location", ""))
                if origin(following) != origin(url):
                    if method == "HEAD":
                        return use(response)
                    headers.pop("Authorization", None)
                url = following
        raise Damaged("cannot be fetched: its server redirects without end.", code="source.network")

    def _send(self, method: str, url: str, headers: dict[str, str]) -> Response:
        try:
            request = urllib.request.Request(quote(url, safe=string.punctuation), headers=headers, method=method)
            return send(request, self.timeout)
        except (ValueError, http.client.InvalidURL):  # their text may quote a credential
            raise Damaged(
                "cannot be fetched: its address, the proxy's or the token is malformed.", code="source.network"
            ) from None

    def _chunks(self, response: Response, most: int) -> Iterator[bytes]:
        started, done = time.monotonic(), 0
        while done < most:
            response.allow(started + self.timeout + done / _SLOWEST)
            chunk = response.read1(min(most - done, limits.MIB))
            if not chunk:
                if response.length:
                    raise _Transient("the answer broke off")
                return
            done += len(chunk)
            yield chunk


def require_same(before: Version, now: Version) -> None:
    """What was checked must be what is read later."""
    if before.size != now.size or (before.tag and now.tag and before.tag != now.tag):
        raise Damaged("changed on its server while it was being read. Try again.", code="source.changed")


def _tag(response: Response) -> str:
    return (response.headers.get("ETag") or response.headers.get("Last-Modified") or "").removeprefix("W/")


def _require_success(response: Response) -> None:
    # Such as `"api";r=0;t=55`: the requests that remain, and the seconds until there are more.
    limit = re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*([0-9]{1,9})", response.headers.get("RateLimit", ""))
    if response.status == 429 and limit:
        raise _RateLimited(int(limit[1]))
    if response.status in _TRANSIENT:
        wait = response.headers.get("Retry-After", "")
        raise _Transient(f"HTTP {response.status} {response.reason}", float(wait) if wait.isdecimal() else 0)
    if response.status not in (200, 206):
        raise Rejected(response)
    if response.headers.get("Content-Encoding", "identity").lower() not in ("identity", ""):
        raise Damaged(
            "cannot be checked from here: its server compresses it unasked. Download it first.", code="source.network"
        )


def _redirected(url: str, location: str) -> str:
    try:
        following = urljoin(url, location)
        scheme = origin(following)[0]
    except ValueError:
        scheme = ""
    if scheme not in ("https", origin(url)[0]):
        raise Damaged(
            "cannot be fetched: its server redirects to an address that is malformed or less secure.",
            code="source.network",
        )
    return following


def _extent(response: Response, offset: int) -> tuple[int, int | None]:
    """Where in the file the body starts, and the size of the file."""
    if response.status == 200:
        return 0, response.length
    found = re.fullmatch(r"bytes ([0-9]{1,19})-[0-9]{1,19}/([0-9]{1,19})", response.headers.get("Content-Range", ""))
    if not found or int(found[1]) > offset:
        raise Damaged(
            "cannot be checked from here: its server answers with a wrong range. Download it first.",
            code="source.network",
        )
    return int(found[1]), int(found[2])
