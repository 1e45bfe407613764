"""Bad requests, clients that leave, and a server that is full."""

import base64
import io

import pytest
from PIL import Image

from enginecheck.engine.serving.reply import ReplyState
from tests.replies import tools
from tests.serve.servers import CHAT, ENDLESS, REPLIES, ask, roomy, sent, wait_for

CHATS, TEXTS = "/v1/chat/completions", "/v1/completions"


def with_picture(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


def png(size):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"best_of": 2}, "best_of", "is not supported"),
        ({"store": True}, "store", "should be False"),
        ({"max_tokens": "3"}, "max_tokens", "valid integer"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"max_completion_tokens": 3}, "max_tokens", "differ"),
        ({"top_logprobs": 3}, "top_logprobs", "needs logprobs"),
        ({"stream_options": {"include_usage": True}}, "stream_options", "needs stream"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "does not read"),
        ({"chat_template_kwargs": {"messages": []}}, None, "cannot be given"),
        ({"logit_bias": {"9999": 1}}, None, "9999"),
        ({"tools": tools()}, None, "tools are not supported for this chat template"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema", "is needed"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, None, "be enforced"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, None, "ignore_eos"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "no content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None, "lone surrogate"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]", "not supported"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image", "path": "a"}]}]},
            "messages[0].content[0]",
            "tag",
        ),
        ({"messages": [{"role": "user", "content": "x " * 40_000}]}, None, "the context has room"),
        (with_picture("data:;base64,AAAA"), "messages[0].content", "holds no JPEG"),
        (with_picture(png((6000, 6000))), "messages[0].content", "pixels"),
        (with_picture(png((8, 8))), None, "cannot take a picture"),
    ],
)
def test_what_is_not_honoured_is_a_400_that_names_it(served, fields, param, message):
    status, answer = ask(served[1], CHATS, CHAT | fields)
    assert (status, answer["error"]["type"], answer["error"]["param"]) == (400, "invalid_request_error", param)
    assert message in answer["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        (CHATS, b"{", 400),
        (CHATS, b"[]", 400),
        (CHATS, b"\xff\xfe\xfd", 400),
        pytest.param(CHATS, b"[" * 100_000, 400, id="deep"),
        pytest.param(CHATS, b" " * ((1 << 20) + 1), 413, id="large"),
        pytest.param(CHATS, [b" " * (1 << 19)] * 3, 413, id="chunked"),
        (CHATS, None, 405),
        ("/v1/responses", {}, 404),
        ("/other", None, 404),
        (TEXTS, {"prompt": [{"role": "user", "content": "a"}]}, 400),
        (TEXTS, {"prompt": [1, 9999], "stream": True}, 400),
        (TEXTS, {"prompt": "a", "echo": True}, 400),
        (TEXTS, {"prompt": ["a"] * 9, "n": 9}, 400),
    ],
)
def test_every_error_has_openais_form(served, path, body, status):
    got, answer = ask(served[1], path, body)
    assert (got, set(answer["error"])) == (status, {"message", "type", "param", "code"})


def test_a_null_field_asks_for_nothing(served):
    _, answer = ask(served[1], CHATS, CHAT | {"audio": None, "n": None, "stop": None})
    assert answer["choices"][0]["message"]["content"] == REPLIES["chat"]["reply"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_place(served, stream):
    engine, port = served
    engine.set_limits(running=2, waiting=0)
    with sent(port, TEXTS, ENDLESS | {"stream": stream, "n": 2}):
        wait_for(lambda: engine.stats().running == 2)
        status, answer = ask(port, CHATS, CHAT)
        assert (status, answer["error"]["code"]) == (503, "busy")
    wait_for(lambda: engine.stats()[:3] == (0, 0, 0))
    engine.set_limits()


def test_a_bad_prompt_cancels_those_before_it(served):
    assert ask(served[1], TEXTS, ENDLESS | {"prompt": ["a", [9999]]})[0] == 400
    assert ask(served[1], "/health")[1]["running"] == 0


def test_a_body_that_never_comes_holds_its_place_only_for_a_while(started, tmp_path, monkeypatch):
    _, port = started(roomy(tmp_path), max_requests=1)
    with sent(port, CHATS, b"{", {"Content-Length": "9"}):
        wait_for(lambda: ask(port, CHATS, b"")[0] == 503)
    wait_for(lambda: ask(port, CHATS, b"")[0] == 400)
    monkeypatch.setattr("enginecheck.serve.exchange.PATIENCE", 0.05)
    assert ask(port, CHATS, b"{", {"Content-Length": "9"})[0] == 408


def test_a_fault_in_a_reply_is_logged_and_told_to_that_client(served, monkeypatch, caplog):
    def fail(*_):
        raise ValueError("logits are not finite")

    with monkeypatch.context() as patch:
        patch.setattr(ReplyState, "add", fail)
        status, answer = ask(served[1], CHATS, CHAT)
        with sent(served[1], CHATS, CHAT | {"stream": True}) as connection:
            last = connection.getresponse().read().split(b"\n\n")[-2]
    assert (status, answer["error"]["type"]) == (500, "server_error")
    assert last.startswith(b'data: {"error":')
    assert "logits are not finite" in caplog.text
    assert ask(served[1], CHATS, CHAT)[0] == 200
