"""`verify --endpoint` against a mock server that is right, or wrong in one way."""

import json
import math

import numpy as np
import pytest
from gguf import GGMLQuantizationType, dequantize, quantize
from tokenizers import Tokenizer, pre_tokenizers

import enginecheck
from enginecheck.compare.endpoint.logprobs import listed_kl
from tests.compare.endpoint.mock import serving
from tests.released.interface import run
from tests.support import copy_safetensors, fixture, read_tensors

CHAT = fixture("llama-chat")


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    monkeypatch.setattr("enginecheck.compare.endpoint.continuations.REPLY_TOKENS", 16)


def verified(served=CHAT, source=CHAT, options=None, **habits):
    with serving(served, **habits) as server:
        return enginecheck.verify(source, endpoint=server.url, threads=1, **options or {})


def faults(found):
    return {each.code.removeprefix("endpoint."): each.status for each in found.checks if each.status != "passed"}


def message(found, name):
    return next(each.message for each in found.checks if each.code == f"endpoint.{name}")


def with_matrices(folder, change):
    matrices = {name: value for name, value in read_tensors("llama-chat").items() if "_proj" in name}
    return copy_safetensors("llama-chat", folder, tensors={name: change(each) for name, each in matrices.items()})


OLLAMA = {"layout": "bytes", "wraps_text": True, "lists_stop": False, "obeys_bias": False, "penalty": 0.3}


@pytest.mark.parametrize(
    ("habits", "notes"),
    [
        ({}, set()),
        ({"layout": "legacy", "most_listed": 5}, set()),
        ({"layout": "spelled"}, set()),
        ({"after_sampling": True}, {"endpoint.after-sampling"}),
        (OLLAMA, {"endpoint.chat-only", "endpoint.not-greedy"}),
    ],
)
def test_the_right_model_passes(habits, notes):
    found = verified(**habits)
    assert (found.passed, faults(found), {each.code for each in found.notes}) == (True, {}, notes)
    assert found.kl < 1e-6
    assert [each.prompts for each in found.by_prompt] == ["texts", "chats", "the long prompt"]


def test_rounding_is_told_from_another_model(tmp_path):
    def rounded(matrix):  # by the format's makers; the rows of 40 are padded to whole blocks
        kind, padded = GGMLQuantizationType.Q4_0, np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 32)))
        return np.ascontiguousarray(dequantize(quantize(padded, kind), kind)[:, : matrix.shape[1]])

    def tuned(matrix):
        return (matrix + 0.25 * matrix.std() * random.standard_normal(matrix.shape)).astype(np.float32)

    random, quantised = np.random.default_rng(0), with_matrices(tmp_path / "q4", rounded)
    found = verified(quantised)
    assert (found.passed, "quantised" in message(found, "logprobs"), found.kl > 0.005) == (True, True, True)
    assert faults(verified(quantised, options={"max_kl": 0.002})) == {"logprobs": "failed"}
    other = verified(with_matrices(tmp_path / "other", tuned))
    assert (faults(other), "another model" in message(other, "logprobs")) == ({"logprobs": "failed"}, True)


def test_a_window_that_only_the_long_prompt_passes(tmp_path):
    config = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 130}
    found = verified(source=copy_safetensors("llama-chat", tmp_path, config=config))
    assert (faults(found), "the long prompt" in message(found, "logprobs")) == ({"logprobs": "failed"}, True)


def test_a_server_that_cuts_long_prompts_is_not_blamed_for_it():
    found = verified(context=190)
    assert found.passed
    assert "the server read 190 tokens of a prompt" in found.unchecked[0]


def test_tokenizers():
    with enginecheck.load(CHAT) as engine:
        encode = engine.tokenizer.encode
    bos = verified(encode=lambda text: [1] * (not text.startswith("<|")) + encode(text))
    assert faults(bos) == {"tokenizer": "failed", "logprobs": "unseen"}  # the chats alone have too few positions
    assert "adds 1 token in every text" in message(bos, "tokenizer")
    digits = verified(encode=lambda text: encode(text.replace("1987", "19 87")), **OLLAMA)
    assert (faults(digits), message(digits, "tokenizer").startswith("digits:")) == ({"tokenizer": "failed"}, True)


def test_a_server_may_follow_tokenizer_json_where_transformers_replaces_its_stages(tmp_path):
    source = copy_safetensors("llama-chat", tmp_path)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("r", "isolated"), tokenizer.pre_tokenizer])
    tokenizer.save(str(source / "tokenizer.json"))
    settings = source / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("TokenizersBackend", "GPT2Tokenizer"))
    found = verified(source=source, encode=lambda text: tokenizer.encode(text).ids)
    assert (found.passed, [each.code for each in found.notes]) == (True, ["endpoint.tokenizer-file"])
    found = verified(source=source)
    assert (found.passed, found.notes) == (True, ())


def test_templates():
    added = verified(render=lambda text: "<|im_start|>system\nHi<|im_end|>\n" * ("system" not in text) + text)
    assert faults(added) == {"template": "failed"}
    assert ("one question" in message(added, "template"), "system" in message(added, "template")) == (True, False)
    same_count = verified(render=lambda text: text.replace("\n", "\t"))
    assert (faults(same_count), "chats" in message(same_count, "logprobs")) == ({"logprobs": "failed"}, True)


@pytest.mark.parametrize(
    ("habits", "said"),
    [
        ({"stop_ids": ()}, 'goes on after the stop token "<|im_end|>" (2)'),
        ({"stop_ids": (), "layout": "bytes"}, "goes on after the stop token"),
        ({"stop_text": "=", "lists_stop": False}, 'where the checkpoint goes on with "="'),
    ],
)
def test_wrong_stops(habits, said):
    found = verified(**habits)
    assert (faults(found), said in message(found, "stopping")) == ({"stopping": "failed"}, True)


def test_a_stop_token_that_no_reply_reaches_is_forced(tmp_path):
    source = copy_safetensors("llama-chat", tmp_path)
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    assert "(0)" in message(found := verified(source=source), "stopping")
    assert faults(found) == {"stopping": "failed"}
    assert "(0), which the server never wrote" in verified(source=source, obeys_bias=False).unchecked[-1]


@pytest.mark.parametrize(
    ("habits", "unseen"),
    [
        ({"layout": "none"}, {"logprobs", "stopping"}),
        ({"most_listed": 1}, {"logprobs"}),
        ({"most_listed": 1, "after_sampling": True}, {"logprobs"}),
        ({"usage": False}, {"tokenizer", "template"}),
    ],
)
def test_what_is_not_seen_does_not_pass(habits, unseen):
    found = verified(options={"ignore": ["endpoint.logprobs", "*"]}, **habits)
    assert (found.passed, found.conclusive, faults(found)) == (False, False, dict.fromkeys(unseen, "unseen"))


def test_an_unseen_count_can_be_waived():
    found = verified(options={"ignore": ["endpoint.tokenizer", "endpoint.template"]}, usage=False)
    assert (found.passed, set(faults(found).values())) == (True, {"waived"})


def test_listed_kl():
    want, got = np.log([0.5, 0.25]), np.log([0.25, 0.125])
    assert listed_kl(want, got, False) == pytest.approx(0.75 * math.log(2) + 0.25 * math.log(0.25 / 0.625))
    assert listed_kl(want, got, True) == pytest.approx(0, abs=1e-12)


def test_command():
    with serving(CHAT) as server:
        arguments = ("verify", CHAT, "--endpoint", server.url, "--threads", 1)
        code, out = run(*arguments, "--text", "My own prompt")
        assert (code, out.startswith("✓ passed"), "Not checked: positions past" in out) == (0, True, True)
        assert any(body.get("prompt") == "My own prompt" for *_, body in server.habits.requests)
        server.habits.layout = "none"
        code, out = run(*arguments)
        assert (code, out.startswith("! cannot tell"), "gives no logprobs" in out) == (1, True, True)
        found = json.loads(run(*arguments, "--format", "json")[1])
        assert [found[key] for key in ("verdict", "conclusive", "kl", "model")] == ["failed", False, None, "tiny"]
        code, out = run(*arguments, "--model", "other", "--format", "json")
        assert (code, json.loads(out)["error_code"], "no such model" in out) == (2, "endpoint.declined", True)
        assert run(*arguments, "--against", CHAT)[0] == run("verify", CHAT, "--model", "tiny")[0] == 2
