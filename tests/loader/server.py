"""A web server on loopback that serves a folder, plainly or as the hub does, and fails on request."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.requests.append((self.path, self.headers.get("Authorization")))
        with suppress(ConnectionError):
            if not self.server.intercept(self):
                self.serve(unquote(urlsplit(self.path).path))

    do_HEAD = do_GET

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
        return True

    def serve(self, path):
        server, root = self.server, self.server.root
        if path == "/api/models/org/tiny/revision/main" and server.lists:
            siblings = [{"rfilename": each.relative_to(root).as_posix()} for each in root.rglob("*") if each.is_file()]
            return self.answer(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        file = root / re.sub(rf"^/(org/tiny/resolve/(main|{COMMIT})/)?", "", path)
        if not file.is_file():
            return self.answer(server.absent)
        size = file.stat().st_size
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if server.ranges else None
        first, last = (int(span[1]), min(int(span[2] or size), size - 1)) if span else (0, size - 1)
        if span and first >= size:
            return self.answer(416)
        tag = hashlib.sha1(f"{file.name} {size} {file.stat().st_mtime_ns}".encode()).hexdigest()
        self.answer(
            206 if span else 200,
            Content_Length=last + 1 - first if server.lengths else None,
            Content_Range=span and f"bytes {first}-{last}/{size}",
            ETag=f'"{tag}"',
            X_Repo_Commit=COMMIT,
        )
        with open(file, "rb") as data:
            data.seek(first)
            left = 0 if self.command == "HEAD" else min(last + 1 - first, server.cuts.pop() if server.cuts else size)
            while left:
                chunk = data.read(min(left, 1 << 16))
                server.sent += len(chunk)
                left -= self.wfile.write(chunk)


class Server(ThreadingHTTPServer):
    """`intercept` may answer a request first; each of `cuts` breaks off one body after so many bytes."""

    request_queue_size = 64
    ranges = lengths = lists = True
    absent = 404
    sent = 0

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.cuts = [], []
        self.intercept = lambda handler: False


@contextmanager
def serving(root, tls=None):
    root.mkdir(exist_ok=True)
    with Server(root) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
            server.url = server.url.replace("http", "https")
        thread = threading.Thread(target=server.serve_forever, args=(0.005,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
