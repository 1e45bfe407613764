"""Running an app under uvicorn."""

import signal
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp


def bound(host: str, port: int) -> socket.socket:
    """A socket that does not listen yet, so that a port in use shows before the model is loaded. Raises OSError."""
    family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError:
        listener.close()
        raise
    return listener


def run_app(app: ASGIApp, listener: socket.socket, drain: int, ready: Callable[[str], object]) -> None:
    """Serve until SIGTERM or Ctrl-C. Then take no new request, and give the open ones `drain` seconds to finish.

    `ready` is called with the server's URL once it listens.
    """
    config = uvicorn.Config(
        app, log_config=None, access_log=False, lifespan="off", ws="none", timeout_graceful_shutdown=drain
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again after it has drained, which would end the process before the engine is closed.
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        listener.listen(config.backlog)
        host, port = listener.getsockname()[:2]
        ready(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        server.run([listener])
    finally:
        signal.signal(signal.SIGTERM, before)
