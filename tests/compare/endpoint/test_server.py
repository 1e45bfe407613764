"""The connection to a server: its address, its key, and answers that are no completions."""

import socket
import threading

import pytest

from enginecheck.compare.endpoint import server as module
from enginecheck.compare.endpoint.replies import complete
from enginecheck.compare.endpoint.server import Server
from enginecheck.refusals.verification import EndpointError
from tests.compare.endpoint.mock import serving
from tests.support import fixture

KEY = "sk-proj-Zq83hTTr0wLmN41x"


@pytest.fixture
def mock():
    with serving(fixture("llama-chat")) as server:
        yield server


def failure(url, model=None, variable=None, timeout=30):
    with pytest.raises(EndpointError) as raised:
        complete(Server(url, model, variable, timeout), "Hi", 2, 5)
    return raised.value.code.removeprefix("endpoint."), str(raised.value)


def test_addresses(mock, monkeypatch):
    monkeypatch.setenv("http_proxy", f"{mock.url}/proxy")  # through which the paths would be whole URLs
    for url in (mock.url + "/", mock.url.removesuffix("/v1"), f" {mock.url}/chat/completions\n"):
        assert Server(url, None, None, 30).name == mock.url
    assert {path for path, *_ in mock.habits.requests} == {"/v1/models"}
    for url in ("127.0.0.1:1/v1", "file:///v1", "http://127.0.0.1:port/v1", "http://me:1/hunter2@127.0.0.1:1/v1", ""):
        code, said = failure(url)
        assert (code, "hunter2" in said) == ("address", False)
    assert "usually ends in /v1" in failure(mock.url + "x")[1]


def test_the_models_name(mock):
    mock.habits.models = ("a\x1b[2J", "b")
    assert failure(mock.url) == ("model", rf"{mock.url} serves 2 models: a\x1b[2J, b. Name one with --model.")
    assert complete(Server(mock.url, "b", None, 30), "Hi", 1).prompt_tokens == 2
    mock.habits.models = ()
    assert "lists no model" in failure(mock.url)[1]


def test_the_default_key_is_sent_only_when_asked_for(mock, monkeypatch):
    mock.habits.key = KEY
    assert "Put its key in OPENAI_API_KEY" in failure(mock.url)[1]
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    assert Server(mock.url, None, None, 30).model == "tiny"
    mock.habits.key, mock.habits.requests = None, []
    complete(Server(mock.url, None, None, 30), "Hi", 1)
    assert {sent for _, sent, _ in mock.habits.requests} == {None}


def test_the_default_key_does_not_cross_a_network_in_plain_text(mock, monkeypatch):
    mock.habits.key = KEY
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("no_proxy", "*")
    assert [module._is_loopback(host) for host in ("::1", "localhost", "localhost.example")] == [True, True, False]
    monkeypatch.setattr(module, "_is_loopback", lambda host: False)
    assert "--api-key-env OPENAI_API_KEY" in failure(mock.url)[1]
    assert {sent for _, sent, _ in mock.habits.requests} == {None}
    assert Server(mock.url, None, "OPENAI_API_KEY", 30).model == "tiny"


@pytest.mark.parametrize("status", [200, 307, 400, 401, 503])
def test_an_echoed_key_is_not_shown(mock, monkeypatch, status):
    monkeypatch.setenv("MY_KEY", KEY)
    echo = f"\x1b[31m{KEY}, or {KEY[:11]}…"
    mock.habits.intercept = lambda handler: handler.answer(status, {"error": echo}, Location=f"{mock.url}/{KEY}")
    said = failure(mock.url, "tiny", "MY_KEY")[1]
    assert ("Zq8" in said, "\x1b" in said) == (False, False)
    assert {path for path, *_ in mock.habits.requests} == {"/v1/completions"}  # and no redirect is followed
    assert "Zq8" not in failure(mock.url, "tiny", KEY)[1]
    assert "hunter2" not in failure(mock.url.replace("//", "//me:hunter2@") + "?sig=hunter2", "tiny")[1]


def choice(logprobs):
    return {"choices": [{"text": "a", "logprobs": logprobs}]}


@pytest.mark.parametrize(
    "body",
    [
        b"<html>",
        b"[" * 100_000,
        b" " * (module.MOST_BYTES + 1),
        {"choices": []},
        {"choices": [{"text": 3}]},
        {"choices": [{"text": "a"}], "usage": {"prompt_tokens": "7"}},
        choice({"content": [{"token": "a", "logprob": float("nan")}]}),
        choice({"content": [{"token": "a", "logprob": 10**400}]}),
        choice({"content": [{"token": "a", "logprob": -1, "bytes": 10**9}]}),
        choice({"content": [{"token": "a", "logprob": -1, "id": -1}]}),
        choice({"tokens": ["a"], "token_logprobs": []}),
    ],
    ids=lambda body: str(body)[-40:],
)
def test_rubbish(mock, body):
    mock.habits.intercept = lambda handler: handler.answer(200, body, Content_Length=None)
    code, said = failure(mock.url, "tiny")
    assert (code, len(said) < 400) == ("malformed", True)


def test_tokens_as_ids_and_escaped_bytes(mock):
    legacy = {"tokens": ["token_id:7", r"bytes: \xe4\xbd"], "token_logprobs": [-1, None]}
    mock.habits.intercept = lambda handler: handler.answer(200, choice(legacy))
    tokens = complete(Server(mock.url, "tiny", None, 30), "Hi", 2, 5).tokens
    assert [each.chosen for each in tokens] == [(7, b"", -1), (None, b" \xe4\xbd", -float("inf"))]


def test_absent_silent_and_dripping(mock):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "within 0.1 s" in failure(f"http://127.0.0.1:{silent.getsockname()[1]}", timeout=0.1)[1]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert failure(f"http://127.0.0.1:{closed.getsockname()[1]}", timeout=5)[0] == "unreachable"

    def drip(handler):
        handler.answer(200, b"", Content_Length=None)
        while not threading.Event().wait(0.01):
            handler.wfile.write(b" ")

    mock.habits.intercept = drip
    assert "raise --timeout" in failure(mock.url, "tiny", timeout=0.2)[1]
