"""Servers on loopback for the tests: in a thread, or as the command."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

import uvicorn

from enginecheck.serve.listening import bound
from tests.support import MODELS, copy_safetensors

ROOT = Path(__file__).parents[2]
REPLIES = json.loads((MODELS / "llama-chat" / "replies.json").read_text())
"""What transformers generates."""
CHAT = {"messages": REPLIES["chat"]["messages"], "temperature": 0, "max_tokens": 24}
ENDLESS = {"prompt": "a", "ignore_eos": True, "max_tokens": 1 << 20}


def roomy(folder, template=None, context=1 << 16):
    """The chat fixture with a long context, and perhaps another template."""
    copy_safetensors("llama-chat", folder, config={"max_position_embeddings": context})
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


@contextmanager
def in_thread(app):
    """Gives the port."""
    with bound("127.0.0.1", 0) as listener:
        listener.listen()
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def as_command(source, *options, **environment):
    """Gives the process and its port."""
    command = [sys.executable, "-m", "enginecheck", "serve", str(source), "--port", "0", "--threads", "1", *options]
    inherited = {name: value for name, value in os.environ.items() if name != "ENGINECHECK_API_KEY"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=inherited | environment, **pipes) as process:
        try:
            line = process.stdout.readline()
            assert " on http://127.0.0.1:" in line, process.stderr.read()
            yield process, int(line.rpartition(":")[2])
        finally:
            process.kill()


@contextmanager
def sent(port, path, body=None, headers=None):
    """Gives the connection, once the request is on its way. A body that is a mapping goes as JSON."""
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        yield connection
    finally:
        connection.close()


def ask(port, path, body=None, headers=None):
    """The status, and the JSON or the list of events."""
    with sent(port, path, body, headers) as connection, connection.getresponse() as response:
        text = response.read().decode()
    if not response.headers["Content-Type"].startswith("text/event-stream"):
        return response.status, json.loads(text)
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return response.status, [json.loads(event.removeprefix("data: ")) for event in events]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
