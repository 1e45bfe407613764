"""examples/serve.py, run as a user runs it."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.support import MODELS, copy_safetensors, fixture

COMMAND = [sys.executable, str(Path(__file__).parents[2] / "examples" / "serve.py"), "--port", "0"]


@pytest.fixture(scope="module")
def post():
    command = [*COMMAND, str(fixture("llama-chat"))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:

        def send(body):
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            connection.request("POST", "/generate", json.dumps(body))
            with connection.getresponse() as response:
                return response.status, response.chunked, response.read().decode()

        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            yield send
        finally:
            server.terminate()


def test_concurrent_requests_stream_the_recorded_reply(post):
    chat = json.loads((MODELS / "llama-chat" / "replies.json").read_text())["chat"]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(post, [{"prompt": chat["messages"]}] * 12))
    assert answers == [(200, True, chat["reply"])] * 12


@pytest.mark.parametrize("body", [{}, [], {"prompt": "x " * 500}, {"prompt": "x", "temperature": -1}, {"prompt": 3}])
def test_a_bad_request_is_turned_away(post, body):
    assert post(body)[0] == 400


def test_a_refused_model_is_never_served(tmp_path):
    folder = copy_safetensors("llama", tmp_path, config={"is_causal": False})
    done = subprocess.run([*COMMAND, str(folder)], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert "is_causal" in done.stderr
