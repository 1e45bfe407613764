"""examples/own_app.py."""

import asyncio
import runpy
from urllib.parse import urlencode

import pytest

import enginecheck
from tests.serve.servers import REPLIES, ROOT, ask, in_thread, sent
from tests.support import copy_safetensors, fixture


@pytest.fixture
def example():
    return runpy.run_path(str(ROOT / "examples" / "own_app.py"))


def test_it_streams_the_recorded_reply_and_follows_its_schema(example, monkeypatch):
    monkeypatch.setenv("MODEL", str(fixture("llama-chat")))
    with in_thread(example["app"]) as port:
        with sent(port, "/ask?" + urlencode({"question": REPLIES["chat"]["messages"][0]["content"]})) as connection:
            assert connection.getresponse().read().decode() == REPLIES["chat"]["reply"]
        assert ask(port, "/mood?text=rain")[1]["mood"] in ("happy", "sad")
        assert ask(port, "/ask?question=" + "x+" * 500)[0] == 400


def test_a_refused_model_stops_the_start_up(example, monkeypatch, tmp_path):
    monkeypatch.setenv("MODEL", str(copy_safetensors("llama", tmp_path, config={"is_causal": False})))
    with pytest.raises(enginecheck.Refused, match="is_causal"):
        asyncio.run(example["lifespan"](example["app"]).__aenter__())
