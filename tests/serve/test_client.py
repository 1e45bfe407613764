"""The routes, through OpenAI's own client. The greedy replies are those recorded from transformers."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest

import enginecheck
from tests.replies import TEMPLATES
from tests.serve.servers import CHAT, REPLIES, ROOT, roomy
from tests.support import fixture

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word for /completions


class Weather(pydantic.BaseModel):
    unit: Literal["C", "F"]
    days: int = pydantic.Field(ge=1, le=9)


@pytest.fixture(scope="module")
def connect():
    with openai.DefaultHttpxClient(trust_env=False) as http:
        yield lambda port, key="none": openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=http
        )


@pytest.fixture(scope="module")
def client(served, connect):
    return connect(served[1])


def streamed(client, **asked):
    with client.chat.completions.stream(model="tiny", stream_options={"include_usage": True}, **asked) as events:
        return events.get_final_completion()


def test_models(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        client.chat.completions.create(model="other", **CHAT)


def test_concurrent_chats_give_the_recorded_reply_whole_and_streamed(client):
    calls = [lambda: client.chat.completions.create(model="tiny", **CHAT), lambda: streamed(client, **CHAT)] * 4
    want = REPLIES["chat"]
    with ThreadPoolExecutor(8) as pool:
        for answer in pool.map(lambda call: call(), calls):
            assert [(each.message.content, each.finish_reason) for each in answer.choices] == [(want["reply"], "stop")]
            assert answer.usage.prompt_tokens == len(want["prompt_ids"])
            assert answer.usage.completion_tokens == len(want["reply_ids"])


def test_a_second_turn_reports_its_cached_tokens(client):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief. " * 40}]}, *CHAT["messages"]]
    first = client.chat.completions.create(model="tiny", **CHAT | {"messages": messages})
    messages += [first.choices[0].message, {"role": "user", "content": "Why?"}]
    second = client.chat.completions.create(model="tiny", messages=messages, max_completion_tokens=1)
    assert first.usage.prompt_tokens_details.cached_tokens < 64
    assert 256 <= second.usage.prompt_tokens_details.cached_tokens < second.usage.prompt_tokens


def test_completions_of_texts_and_ids(client):
    want, asked = REPLIES["plain"], {"model": "tiny", "temperature": 0}
    answer = client.completions.create(prompt=[want["prompt"], want["prompt_ids"]], n=2, **asked)
    assert [(each.index, each.text) for each in answer.choices] == [(index, want["reply"]) for index in range(4)]
    assert answer.usage.prompt_tokens == 2 * len(want["prompt_ids"])
    chunks = list(client.completions.create(prompt=want["prompt"], stop=" is", stream=True, **asked))
    assert "".join(chunk.choices[0].text for chunk in chunks) == want["reply"].partition(" is")[0]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]


def test_sampling_is_the_librarys_at_openais_temperature(served, client):
    settings = {"max_tokens": 12, "top_p": 0.9, "presence_penalty": 1.5, "frequency_penalty": -0.5}
    extra = {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.3, "ignore_eos": True}
    asked = {"messages": CHAT["messages"], "seed": 7, "n": 2, "logit_bias": {"70": 2}, "extra_body": extra}
    answer = client.chat.completions.create(model="tiny", **asked, **settings)
    settings |= extra | {"temperature": 1.0, "logit_bias": {70: 2.0}}
    want = [served[0].complete(CHAT["messages"], seed=seed, **settings).text for seed in (7, 8)]
    assert [choice.message.content for choice in answer.choices] == want
    assert want[0] != want[1]


def test_logprobs_spell_the_text_on_both_routes(client):
    asked = CHAT | {"logprobs": True, "top_logprobs": 3}
    for answer in (client.chat.completions.create(model="tiny", **asked), streamed(client, **asked)):
        tokens = answer.choices[0].logprobs.content
        assert b"".join(bytes(each.bytes) for each in tokens).decode() == REPLIES["chat"]["reply"]
        assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].logprob == each.logprob for each in tokens)
    choice = client.completions.create(model="tiny", prompt=REPLIES["plain"]["prompt"], temperature=0, logprobs=2)
    text, listed = choice.choices[0].text, choice.choices[0].logprobs
    assert [text[at : at + len(token)] for at, token in zip(listed.text_offset, listed.tokens, strict=True)] == [
        next(iter(best)) for best in listed.top_logprobs
    ]


def test_verify_finds_the_checkpoint_behind_the_endpoint(started, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    _, port = started(fixture("llama-chat"))
    result = enginecheck.verify(fixture("llama-chat"), endpoint=f"http://127.0.0.1:{port}/v1", threads=1)
    assert {each.status for each in result.checks} == {"passed"}


def test_a_response_format_is_followed(client):
    asked = {"messages": CHAT["messages"], "response_format": Weather, "seed": 1}
    assert isinstance(client.chat.completions.parse(model="tiny", **asked).choices[0].message.parsed, Weather)
    assert isinstance(streamed(client, **asked).choices[0].message.parsed, Weather)
    answer = client.chat.completions.create(model="tiny", response_format={"type": "json_object"}, **CHAT)
    assert answer.choices[0].message.content.startswith("{")


def test_a_tool_is_called_and_its_result_goes_back(started, connect, tmp_path):
    engine, port = started(roomy(tmp_path, TEMPLATES["mistral"].replace("[/THINK]", "")))
    client, tools = connect(port), [openai.pydantic_function_tool(Weather)]
    asked = CHAT | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 400}
    whole, joined = (
        client.chat.completions.parse(model="tiny", **asked).choices[0],
        streamed(client, **asked).choices[0],
    )
    for choice in (whole, joined):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
        assert call.function.parsed_arguments == Weather.model_validate_json(
            whole.message.tool_calls[0].function.arguments
        )
        result = {"role": "tool", "tool_call_id": call.id, "content": "warm"}
        answer = client.chat.completions.create(model="tiny", messages=[choice.message, result], max_tokens=0)
        written = f"[TOOL_CALLS]Weather[ARGS]{json.dumps(json.loads(call.function.arguments))}warm"
        assert answer.usage.prompt_tokens == len(engine.tokenizer.encode(written))


def test_reasoning_has_a_field_of_its_own(started, connect, tmp_path):
    engine, port = started(roomy(tmp_path, "{{ messages[0].content }}{{ '<think>' if enable_thinking }}"))
    asked = {"model": "tiny", **CHAT, "extra_body": {"chat_template_kwargs": {"enable_thinking": True}}}
    want = "".join(engine.generate(CHAT["messages"][0]["content"] + "<think>", 24, chat=False)).strip()
    message = connect(port).chat.completions.create(**asked).choices[0].message
    assert (message.content, message.reasoning_content) == ("", want)
    deltas = [chunk.choices[0].delta for chunk in connect(port).chat.completions.create(**asked, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == want != ""


def test_a_picture_comes_as_a_data_url_and_never_as_a_path(started, connect):
    engine, port = started(ROOT / "fixtures" / "towers" / "idefics3")
    photo = ROOT / "fixtures" / "vision" / "photo.png"

    def described(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "a cat"}]
        asked = {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 8}
        return connect(port).chat.completions.create(model="tiny", **asked).choices[0].message.content

    want = "".join(engine.generate("a cat", 8, images=[photo]))
    assert described(f"data:image/png;base64,{base64.b64encode(photo.read_bytes()).decode()}") == want
    for url in (str(photo), photo.as_uri(), f"http://127.0.0.1:{port}/health"):
        with pytest.raises(openai.BadRequestError, match="must be a base64 data: URL"):
            described(url)


def test_embeddings(started, connect):
    engine, port = started(ROOT / "fixtures" / "encoders" / "bert", api_key="secret")
    client, texts = connect(port, "secret"), ["a cat", "the dog sat"] * 20
    for encoding in ({}, {"encoding_format": "float"}):
        answer = client.embeddings.create(model="tiny", input=texts, **encoding)
        np.testing.assert_allclose([each.embedding for each in answer.data], engine.embed(texts), atol=1e-6)
        prompted = [f"in the garden, {text}" for text in texts]  # the fixture's default prompt
        assert answer.usage.prompt_tokens == sum(len(engine.tokenizer.encode(text)) for text in prompted)
    for asked, message in [
        ({"input": ["a", "a cat " * 500]}, "text 1 has more than"),
        ({"input": [[1, 2]]}, "valid string"),
        ({"input": "a", "dimensions": 3}, "vectors have"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.embeddings.create(model="tiny", **asked)
    with pytest.raises(openai.BadRequestError, match="cannot generate"):
        client.chat.completions.create(model="tiny", **CHAT)
    with pytest.raises(openai.AuthenticationError):
        connect(port, "guess").models.list()
