"""`enginecheck serve`, as a user runs it."""

import json
import signal

import pytest

from enginecheck.cli import invoke
from enginecheck.serve.listening import bound
from tests.serve.servers import ENDLESS, ROOT, as_command, ask, roomy, sent
from tests.support import copy_safetensors, fixture


def test_sigterm_lets_a_reply_finish_and_ends_an_endless_one(tmp_path):
    key = {"Authorization": "Bearer secret"}
    options = ("--name", "tiny", "--drain", "1")
    with as_command(roomy(tmp_path), *options, ENGINECHECK_API_KEY="secret") as (process, port):
        assert [ask(port, path)[0] for path in ("/health", "/v1/models", "/v1/other")] == [200, 401, 401]
        assert ask(port, "/v1/models", headers=key)[1]["data"][0]["id"] == "tiny"
        asked = ENDLESS | {"stream": True}
        with (
            sent(port, "/v1/completions", asked, key) as endless,
            sent(port, "/v1/completions", asked | {"max_tokens": 200}, key) as short,
        ):
            cut, whole = endless.getresponse(), short.getresponse()
            process.send_signal(signal.SIGTERM)
            assert whole.read().endswith(b"data: [DONE]\n\n")
            last = cut.read().split(b"\n\n")[-2]
        assert json.loads(last.removeprefix(b"data: "))["error"]["code"] == "shutting_down"
        assert process.wait(30) == 0
        assert "Traceback" not in process.stderr.read()


def test_a_refused_model_is_never_served(tmp_path, capsys):
    folder = copy_safetensors("llama", tmp_path, config={"is_causal": False})
    assert invoke(["serve", str(folder), "--port", "0"]) == 1
    assert "is_causal" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([str(ROOT / "fixtures" / "vision" / "vit")], "can be served"),
        ([str(fixture("llama"))], "token ids only"),
        (["absent", "--max-body", "big"], "--max-body: 'big' is no size"),
    ],
)
def test_what_cannot_be_served_is_named(arguments, message, capsys):
    assert invoke(["serve", *arguments, "--port", "0"]) == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_a_port_in_use_and_an_empty_key_show_before_the_model_is_read(capsys, monkeypatch):
    with bound("127.0.0.1", 0) as taken:
        taken.listen()
        assert invoke(["serve", "absent", "--port", str(taken.getsockname()[1])]) == 2
    assert "cannot listen on 127.0.0.1" in capsys.readouterr().err
    monkeypatch.setenv("ENGINECHECK_API_KEY", "")
    assert invoke(["serve", "absent"]) == 2
    assert "is set, but empty" in capsys.readouterr().err
