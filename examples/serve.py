"""A small streaming web service that gates its model at start-up and serves all requests from one engine.

    python examples/serve.py HuggingFaceTB/SmolLM2-135M-Instruct --port 8000
    curl -N localhost:8000/generate -d '{"prompt": "What is the capital of France?"}'

The body has `prompt` (a string, or a list of messages), and may have `max_tokens`, `temperature` and `seed`.
"""

import argparse
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import enginecheck

MOST_BODY_BYTES = 1 << 20
MOST_TOKENS = 1024


class Server(ThreadingHTTPServer):
    """A thread for each request. Each `generate` has a session of its own, and the engine takes their steps in turn."""

    def __init__(self, engine: enginecheck.Engine, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        self.engine = engine


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    timeout = 60
    server: Server

    def do_POST(self) -> None:
        if self.path != "/generate":
            return self.send_error(404)
        try:
            size = int(self.headers.get("Content-Length", 0))
            if not 0 <= size <= MOST_BODY_BYTES:
                return self.send_error(413)
            request = json.loads(self.rfile.read(size))
            most = min(request.get("max_tokens", 256), MOST_TOKENS)
            # Bad arguments and a prompt that does not fit raise here, while an error can still be sent.
            pieces = self.server.engine.generate(
                request["prompt"], most, request.get("temperature", 0), request.get("seed")
            )
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            return self.send_error(400, explain=f"{type(error).__name__}: {error}")
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            for piece in pieces:
                data = piece.encode()
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")
        except ConnectionError:
            self.close_connection = True  # the client has gone, and its session goes with the generator


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--context", type=int)
    options = parser.parse_args()
    try:
        engine = enginecheck.load(options.source, context=options.context)
    except enginecheck.Refused as refused:
        print(refused, file=sys.stderr)
        return 1
    except enginecheck.CheckpointError as error:
        print(ascii(str(error)), file=sys.stderr)
        return 2
    with engine, Server(engine, options.port) as server:
        print(f"serving on http://127.0.0.1:{server.server_port}", flush=True)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            return 0
    return 0


if __name__ == "__main__":
    sys.exit(main())
