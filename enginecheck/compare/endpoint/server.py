"""Requests to an OpenAI-compatible server. Answers are bounded in size and time, and the key is never shown."""

import http.client
import ipaddress
import json
import math
import os
import re
import ssl
import string
import time
import urllib.request
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.error import URLError
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from enginecheck.loader.faults import Damaged
from enginecheck.loader.jsontext import parse_object
from enginecheck.loader.sources.remote.connections import send
from enginecheck.loader.sources.remote.web import PAUSES, TIMEOUT, split_login
from enginecheck.refusals.addresses import split_userinfo, without_secrets, without_secrets_in
from enginecheck.refusals.verification import EndpointError
from enginecheck.refusals.words import listed, shown
from enginecheck.version import __version__

DEFAULT_KEY = "OPENAI_API_KEY"
MOST_BYTES = 4 << 20
_BUSY = (429, 502, 503, 504)
_SECRET_RUN = 6  # so many consecutive characters of a secret are hidden, since servers also echo a part of one


class Declined(EndpointError):
    """The server answered this request with an error. It may still answer others."""


class Server:
    """One served model. No redirect is followed, so credentials reach only the host that was named.

    The key in the variable `key_variable` is always sent. Without that, the one in OPENAI_API_KEY may be meant for
    another service: it is sent only if the server asks for a key, and only over HTTPS or to loopback.
    """

    def __init__(self, url: str, model: str | None, key_variable: str | None, timeout: float) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"the timeout must be a number of seconds above 0, not {timeout!r}")
        url = _base(url)
        self.name, self._timeout = without_secrets(url), min(timeout, 1e6)
        address, self._authorization = split_login(url)
        self._parts = urlsplit(address)
        self._loopback = _is_loopback(self._parts.hostname or "")
        self._secrets = [unquote(urlsplit(url).password or ""), (self._authorization or "").removeprefix("Basic ")]
        self._secrets += [value for _, value in parse_qsl(self._parts.query) if len(value) >= _SECRET_RUN]
        self._credential = "the URL's password"
        if key_variable is not None:
            self._use_key(key_variable)
        self.model = model or self._only_model()

    def post(self, route: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """The answer to a request for the served model. Raises Declined, or EndpointError if the server fails."""
        return self._request(route, json.dumps({"model": self.model, **body}).encode(), self._timeout)

    def shown(self, text: object) -> str:
        """Text from the server: short, on one line, and without our secrets."""
        text = str(text)[:4096]
        hidden: set[int] = set()
        for secret in filter(None, self._secrets):
            size = min(len(secret), _SECRET_RUN)
            for start in range(len(text) - size + 1):
                if text[start : start + size] in secret:
                    hidden.update(range(start, start + size))
        masked = "".join("*" * (at - 1 not in hidden) * 3 if at in hidden else char for at, char in enumerate(text))
        return shown(without_secrets_in(masked))

    def error(self, what: str, code: str) -> EndpointError:
        """An error that says that this server `what`."""
        return EndpointError(f"{shown(self.name)} {what}", code=code)

    def _use_key(self, variable: str) -> None:
        # The name is not shown until it is known to be one: people pass the key itself by mistake.
        if not (key := os.environ.get(variable, "").strip()):
            why = "the variable that --api-key-env names is empty or not set. Give its name, not the key."
            raise EndpointError(why, code="endpoint.denied")
        if not re.fullmatch(r"[ -~]+", key):
            raise EndpointError(f"the key in {shown(variable)} is not printable ASCII.", code="endpoint.denied")
        self._authorization, self._credential = f"Bearer {key}", f"the key in {shown(variable)}"
        self._secrets.append(key)

    def _only_model(self) -> str:
        try:
            entries = self._request("models", None, min(self._timeout, TIMEOUT)).get("data") or []
        except Declined as declined:
            remedy = "Give the API's base URL, which usually ends in /v1, or name the model with --model."
            raise self.error(f"does not list its models: {declined}. {remedy}", "endpoint.model") from None
        if not isinstance(entries, list) or not all(isinstance(e, dict) and type(e.get("id")) is str for e in entries):
            raise self.error("answers /models with no list of models.", "endpoint.malformed")
        names: list[str] = list(dict.fromkeys(each["id"] for each in entries))
        if not names:
            raise self.error("lists no model. Load one, or name it with --model.", "endpoint.model")
        if len(names) > 1:
            some = listed([self.shown(name) for name in names[:1000]], 10)
            raise self.error(f"serves {len(names):,} models: {some}. Name one with --model.", "endpoint.model")
        return names[0]

    def _request(self, route: str, body: bytes | None, timeout: float) -> dict[str, Any]:
        pauses = iter(PAUSES)
        while True:
            status, location, data = self._exchange(route, body, timeout)
            if status in (401, 403):
                self._authorise(status)
            elif status in _BUSY and (pause := next(pauses, None)) is not None:
                time.sleep(pause)
            else:
                break
        if 300 <= status < 400:
            where = self.shown(without_secrets(location)) or "nowhere"
            raise self.error(f"redirects to {where}. If you trust that address, give it.", "endpoint.address")
        text = data.decode("utf-8-sig", "replace")
        if status != 200:
            said = f"/{route} answers HTTP {status} ({self.shown(_message(text)) or 'no message'})"
            if status in _BUSY:
                raise self.error(f"is not ready: {said}. Try again later.", "endpoint.unreachable")
            raise Declined(said, code="endpoint.declined")
        try:
            return parse_object(text)
        except ValueError:
            raise self.error(
                f"answers /{route} with no JSON object: {self.shown(text)}", "endpoint.malformed"
            ) from None

    def _authorise(self, status: int) -> None:
        """Start to send the default key, or raise. The server's message is left out, since it often quotes the key."""
        if self._authorization:
            why = f"It does not accept {self._credential}."
        elif not os.environ.get(DEFAULT_KEY, "").strip():
            why = f"Put its key in {DEFAULT_KEY}, or name another variable with --api-key-env."
        elif self._parts.scheme == "http" and not self._loopback:
            why = f"{DEFAULT_KEY} is not sent over plain HTTP unless you ask for that: --api-key-env {DEFAULT_KEY}."
        else:
            return self._use_key(DEFAULT_KEY)
        raise self.error(f"denies access (HTTP {status}). {why}", "endpoint.denied")

    def _exchange(self, route: str, body: bytes | None, timeout: float) -> tuple[int, str, bytes]:
        """The status, the Location header and the body."""
        headers = {"User-Agent": f"enginecheck/{__version__}", "Content-Type": "application/json"}
        if self._authorization:
            headers["Authorization"] = self._authorization
        url = self._parts._replace(path=f"{self._parts.path}/{route}").geturl()
        deadline = time.monotonic() + timeout
        try:
            request = urllib.request.Request(quote(url, safe=string.punctuation), body, headers)
            with send(request, timeout, direct=self._loopback) as response:
                response.allow(deadline)
                if (response.length or 0) > MOST_BYTES or len(data := response.read(MOST_BYTES + 1)) > MOST_BYTES:
                    raise self.error(f"answers /{route} with more than {MOST_BYTES:,} bytes.", "endpoint.malformed")
                return response.status, response.headers.get("Location", ""), data
        except Damaged as fault:  # the proxy's or the certificates' settings
            raise self.error(str(fault), "endpoint.unreachable") from None
        except (OSError, http.client.HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            if isinstance(cause, TimeoutError):
                remedy = " If it is only slow, raise --timeout." * (body is not None)
                what = f"did not answer /{route} within {timeout:g} s.{remedy}"
            else:
                untrusted = isinstance(cause, ssl.SSLCertVerificationError)
                remedy = (
                    "If you trust its issuer, name it in SSL_CERT_FILE" if untrusted else "Check that it runs there"
                )
                why = self.shown(getattr(cause, "strerror", None) or str(cause) or type(cause).__name__)
                what = f"cannot be reached ({why}). {remedy}."
            raise self.error(what, "endpoint.unreachable") from None


def _base(url: str) -> str:
    """The API's base URL, also from a route's URL or from a bare host, whose API is under /v1."""
    with suppress(ValueError):
        parts = urlsplit(url := url.strip())
        # A password with a raw `/`, `?` or `#` would be read as the host or the path.
        plain = (split_userinfo(url.partition("://")[2]).userinfo or "") == parts.netloc.rpartition("@")[0]
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            path = re.sub(r"/((chat/)?completions|models)$", "", parts.path.rstrip("/"))
            return parts._replace(path=path if parts.path.strip("/") else "/v1", fragment="").geturl()
    why = "the endpoint must be a URL such as http://localhost:8000/v1, with any password in it percent-encoded."
    raise EndpointError(why, code="endpoint.address")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _message(text: str) -> object:
    """The message in an error's body, under the keys that OpenAI, Ollama, vLLM and FastAPI use."""
    with suppress(ValueError):
        body = parse_object(text)
        error = body.get("error") or body
        return error.get("message") or error.get("detail") or text if isinstance(error, dict) else error
    return text.strip()
