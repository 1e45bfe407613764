"""One POST, from its bounded body to its answer. It ends as soon as its client has gone."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import anyio
import anyio.lowlevel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from enginecheck.serve.errors import ApiError, as_api_error

Handler = Callable[[bytes, ExitStack], Awaitable[Response]]

PATIENCE = 60.0  # seconds for a client to send its body, or to take a piece of its answer


@dataclass
class Capacity:
    """What the routes of an app share: the bytes of one body, and how many more requests may be open."""

    body: int
    requests: int


class Exchange:
    """The ASGI app of a route that takes a body."""

    def __init__(self, handler: Handler, capacity: Capacity) -> None:
        self._handler, self._capacity = handler, capacity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._capacity.requests <= 0:
            raise ApiError("too many requests are open; try again later", status=503, code="busy")
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            await send(message)
            started = True

        self._capacity.requests -= 1
        try:
            with suppress(ClientDisconnect):
                await self._answer(await self._body(Request(scope, receive)), scope, receive, noting)
        except asyncio.CancelledError:  # uvicorn cancels the requests that outlast its drain
            error = ApiError("the server is shutting down", status=503, code="shutting_down")
            with anyio.move_on_after(1):
                if started:
                    await send({"type": "http.response.body", "body": error.event().encode()})
                else:
                    await error.response()(scope, receive, send)
        finally:
            self._capacity.requests += 1

    async def _body(self, request: Request) -> bytes:
        most, data = self._capacity.body, bytearray()
        too_large = f"the body is over the limit of {most:,} bytes"
        if int(request.headers.get("content-length", 0)) > most:
            raise ApiError(too_large, status=413)
        with anyio.move_on_after(PATIENCE):
            async for chunk in request.stream():
                if len(data) + len(chunk) > most:
                    raise ApiError(too_large, status=413)
                data += chunk
            return bytes(data)
        raise ApiError(f"the body did not arrive within {PATIENCE:g} seconds", status=408)

    async def _answer(self, data: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async def send_in_time(message: Message) -> None:
            # A backlog of events would otherwise go out with no turn for other requests, or for `watch`.
            await anyio.lowlevel.checkpoint()
            with anyio.move_on_after(PATIENCE):
                return await send(message)
            group.cancel_scope.cancel()

        async def never() -> Message:  # `watch` is the one reader of `receive`
            await anyio.sleep_forever()
            raise AssertionError

        with ExitStack() as stack:
            async with anyio.create_task_group() as group:
                group.start_soon(watch)
                try:
                    response = await self._handler(data, stack)
                except Exception as error:
                    stack.close()
                    response = as_api_error(error).response()
                await response(scope, never, send_in_time)
                group.cancel_scope.cancel()
