"""A reply as its maker's template writes it must be read back, and be allowed. llama.cpp's source has the templates."""

import json
import os
from pathlib import Path

import pytest

from enginecheck.loader import open_checkpoint
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from tests.replies import QUESTION, joined, read, reader, tools

pytestmark = pytest.mark.oracle

ENDS = ("<|im_end|>", "<|eot_id|>", "</s>", "<|call|>", "<|return|>", "<|end_of_text|>")
ARGUMENTS = {"city": 'Tromsø "N"\n{1}', "unit": "C", "days": 3, "hours": [0, 23]}

# For each template: how many calls it writes in one turn, and whether it writes reasoning.
MAKERS = {
    "Qwen-Qwen2.5-7B-Instruct": (2, False),
    "Qwen-Qwen3-0.6B": (2, True),
    "Qwen3-Coder": (2, False),
    "Qwen3.5-4B": (2, True),
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": (2, False),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": (2, False),
    "meta-llama-Llama-3.1-8B-Instruct": (1, False),
    "meta-llama-Llama-3.2-3B-Instruct": (1, False),
    "meta-llama-Llama-3.3-70B-Instruct": (1, False),
    "mistralai-Mistral-Nemo-Instruct-2407": (2, False),
    "Mistral-Small-3.2-24B-Instruct-2506": (2, False),
    "mistralai-Ministral-3-14B-Reasoning-2512": (2, True),
    "unsloth-mistral-Devstral-Small-2507": (2, False),
    "openai-gpt-oss-120b": (1, True),
    "ibm-granite-granite-4.0": (2, False),
}


@pytest.fixture
def models():
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source folder")
    return Path(os.environ["LLAMA_CPP_SOURCE"], "models")


@pytest.fixture(params=["marked", "spelled"])
def maker(request, models):
    folder, codec = models / "templates", request.getfixturevalue(request.param)
    return lambda name: codec.with_template((folder / f"{name}.jinja").read_text(encoding="utf-8"))


def written(codec, name, text="", reasoning="", calls=()):
    """The assistant's turn, from the end of the prompt to its stop token."""
    message = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
    if reasoning and "Ministral" in name:
        message["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
    message["tool_calls"] = [{"id": "a1b2c3d4e", "name": n, "arguments": json.dumps(given)} for n, given in calls]
    prompt = codec.render(QUESTION, tools=tools())
    whole = codec.render([*QUESTION, message], tools=tools(), add_generation_prompt=False)
    assert whole.startswith(prompt)
    turn = whole.removeprefix(prompt)
    return turn[: min(at for end in ENDS if (at := turn.find(end)) >= 0)]


@pytest.mark.parametrize("name", MAKERS)
def test_calls_and_reasoning_are_read_back(maker, name):
    codec, (count, reasons) = maker(name), MAKERS[name]
    calls, reasoning = [("get_weather", ARGUMENTS), ("get", {})][:count], "It may be.\n\nAsk." * reasons
    reply = written(codec, name, "", reasoning, calls)
    for asked in ({"tools": tools()}, {"tools": tools(strict=True)}, {"tools": tools(), "tool_choice": "required"}):
        assert joined(read(codec, reply, **asked)) == ("", reasoning, calls)


@pytest.mark.parametrize("name", MAKERS)
def test_an_answer_is_read_back(maker, name):
    codec, reasoning, text = maker(name), "It may be." * MAKERS[name][1], '{"warm": [1, "<"]}'
    reply = written(codec, name, text, reasoning)
    for asked in ({}, {"tool_choice": "none"}, {"tool_choice": "none", "schema": {"type": "object"}}):
        assert joined(read(codec, reply, tools=tools(), **asked)) == (text, reasoning, [])


@pytest.mark.parametrize("name", ["Qwen-QwQ-32B", "deepseek-ai-DeepSeek-V3.1"])
def test_reasoning_that_the_prompt_opens(maker, name):
    asked = {"template_args": {"enable_thinking": True, "thinking": True}}
    assert joined(read(maker(name), "Hm.\n</think>\n\nYes.", **asked)) == ("Yes.", "Hm.", [])


@pytest.mark.parametrize(
    "name",
    [
        "google-gemma-2-2b-it",
        "google-gemma-4-31B-it",
        "microsoft-Phi-3.5-mini-instruct",
        "GLM-4.6",
        "deepseek-ai-DeepSeek-V3.1",
        "meetkai-functionary-medium-v3.2",
        "MiniMax-M2",
    ],
)
def test_another_maker_is_not_supported(maker, name):
    with pytest.raises(TextError, match="tools are not supported for this chat template"):
        reader(maker(name), tools=tools())


@pytest.mark.parametrize(
    ("vocabulary", "name"), [("qwen2", "Qwen-Qwen3-0.6B"), ("llama-spm", "mistralai-Mistral-Nemo-Instruct-2407")]
)
def test_no_mask_bans_a_token_of_a_real_vocabulary_that_the_maker_writes(models, vocabulary, name):
    codec = Codec(open_checkpoint(models / f"ggml-vocab-{vocabulary}.gguf"))
    codec = codec.with_template((models / "templates" / f"{name}.jinja").read_text(encoding="utf-8"))
    reply = written(codec, name, "", "Hm, 你好." * MAKERS[name][1], [("get_weather", ARGUMENTS)])
    one = reader(codec, tools=tools(strict=True))
    for token in codec.encode(reply, add_special=False):
        assert one.allowed()[token], codec.decode([token])
        one.add(token)
