"""The ASGI app: its routes, its key and its errors."""

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from enginecheck.engine.engine import Engine
from enginecheck.refusals.sizes import parse_size
from enginecheck.serve.errors import ApiError, as_api_error, json_response
from enginecheck.serve.exchange import Capacity, Exchange
from enginecheck.serve.routes import ModelRoutes


def create_app(
    engine: Engine,
    name: str,
    *,
    api_key: str | None = None,
    max_body: int | str = "16MiB",
    max_requests: int = 512,
    checkpoint_defaults: bool = False,
) -> Starlette:
    """OpenAI's routes for an engine, which the caller still owns. Raises ValueError if its model fits none of them.

    With an `api_key`, every route under /v1 needs it. With `checkpoint_defaults`, sampling settings that a request
    leaves out are the checkpoint's, and not OpenAI's.
    """
    if api_key is not None and not api_key.strip():
        raise ValueError("the API key is empty")
    routes, capacity = ModelRoutes(engine, name, checkpoint_defaults), Capacity(parse_size(max_body), max_requests)
    versioned = [
        Route("/models", _get(lambda _: {"object": "list", "data": [routes.model()]})),
        Route("/models/{name:path}", _get(lambda request: routes.model(request.path_params["name"]))),
        Route("/chat/completions", Exchange(routes.chat, capacity), methods=["POST"]),
        Route("/completions", Exchange(routes.completions, capacity), methods=["POST"]),
        Route("/embeddings", Exchange(routes.embeddings, capacity), methods=["POST"]),
    ]
    guard = [Middleware(_KeyGuard, api_key.strip())] if api_key else []
    return Starlette(
        routes=[Route("/health", _get(lambda _: routes.health())), Mount("/v1", routes=versioned, middleware=guard)],
        exception_handlers={ApiError: _failed, HTTPException: _failed, Exception: _failed},
    )


class _KeyGuard:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key.encode(errors="surrogateescape")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.strip().encode("latin-1"), self._key):
            raise ApiError("the API key is missing or wrong", status=401, code="invalid_api_key")
        await self._app(scope, receive, send)


def _get(answer: Callable[[Request], Any]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        return json_response(answer(request))

    return endpoint


async def _failed(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
        return ApiError(message, status=error.status_code).response(error.headers)
    return as_api_error(error).response()
