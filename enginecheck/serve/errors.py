"""Failures in OpenAI's form."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from enginecheck.engine.engine import ContextFull
from enginecheck.engine.serving.limits import Busy
from enginecheck.text.errors import TextError

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class ApiError(Exception):
    """A request that is turned away. `param` is the field at fault."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self, headers: Mapping[str, str] | None = None) -> Response:
        """As a whole answer."""
        return json_response(self.body, self.status, headers or _HEADERS.get(self.status))

    def event(self) -> str:
        """As the last event of a stream."""
        return f"data: {dumps(self.body)}\n\n"


def as_api_error(error: Exception, started: bool = False) -> ApiError:
    """The cause of a fault of the server goes only to its log.

    A ValueError means a bad argument until a reply has `started`. After that only a TextError does, for its schema.
    """
    if isinstance(error, ApiError):
        return error
    if isinstance(error, Busy | MemoryError):
        return ApiError(str(error) or "the server is out of memory", status=503, code="busy")
    if isinstance(error, TextError if started else ValueError):
        too_long = isinstance(error, ContextFull) or "the context has room" in str(error)
        return ApiError(f"{error!s:.1000}", code="context_length_exceeded" if too_long else None)
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return ApiError("the request failed; the server's log has the cause", status=500)


def dumps(value: Any) -> str:
    """In ASCII, which also carries a lone surrogate, and has no line separator that could cut an event."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def json_response(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A whole answer in JSON."""
    return Response(dumps(value), status, headers, "application/json")
