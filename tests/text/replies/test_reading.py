"""Reasoning and tool calls, read from replies as models write them. test_makers.py has the makers' own templates."""

import pytest

from enginecheck.text.errors import TextError
from enginecheck.text.replies.parts import ToolCall
from enginecheck.text.replies.reader import ReplyReader
from tests.replies import QUESTION, TEMPLATES, joined, make_codec, read, reader, tools

OSLO = ("get_weather", {"city": "Oslo"})
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TYPED = "<parameter=city>\n12\n</parameter>\n<parameter=days>\n3\n</parameter>\n<parameter=wind>\nTrue\n</parameter>"

REPLIES = [
    ("hermes", " a < b <tool é\n", (" a < b <tool é\n", "", [])),
    ("hermes", "<think>\nHm.\n\nSo.\n</think>\n\nYes.", ("Yes.", "Hm.\n\nSo.", [])),
    ("hermes", "<think>\nHm </thi", ("", "Hm </thi", [])),
    ("hermes", "Write <think> first.", ("Write <think> first.", "", [])),
    ("hermes", f"<think>{CALL}</think>No.", ("No.", CALL, [])),
    ("hermes", f"<think>Hm.</think>\n\nWait.\n{CALL}\n{CALL}\n", ("Wait.", "Hm.", [OSLO, OSLO])),
    ("hermes", f"A {CALL} B", ("A B", "", [OSLO])),
    ("hermes", CALL.removesuffix("</tool_call>"), ("", "", [OSLO])),
    ("hermes", CALL.replace("Oslo", "</tool_call>}"), ("", "", [("get_weather", {"city": "</tool_call>}"})])),
    ("hermes", f"<tool_call>oops {CALL}", ("<tool_call>oops", "", [OSLO])),
    (
        "elements",
        f"Hm.\n</think>\n\n<tool_call>\n<function=get_weather>\n{TYPED}\n</function>\n</tool_call>",
        ("", "Hm.", [("get_weather", {"city": "12", "days": 3, "wind": True})]),
    ),
    (
        "llama",
        '{"name": "get_weather", "parameters": {"city": "Oslo"}}; {"name": "get"}',
        ("", "", [OSLO, ("get", {})]),
    ),
    ("llama", '{"type": "function", "name": "get", "parameters": {}}', ("", "", [("get", {})])),
    ("mistral-list", '[TOOL_CALLS] [{"name": "get_weather", "arguments": {"city": "Oslo"}}]', ("", "", [OSLO])),
    ("mistral-id", '[TOOL_CALLS]get_weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', ("", "", [OSLO])),
    ("mistral", "[THINK]Hm.[/THINK][1] So[TOOL_CALLS]get[ARGS]{}", ("[1] So", "Hm.", [("get", {})])),
    ("harmony", f"{THOUGHT}<|channel|>final<|message|>Yes.", ("Yes.", "Hm.", [])),
    ("harmony", f"{THOUGHT}<|channel|>fin", ("", "Hm.", [])),
    (
        "harmony",
        f"{THOUGHT}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        '<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{"city":"Oslo"}',
        ("Wait.", "Hm.", [OSLO]),
    ),
    ("harmony", "<|channel|>commentary to=functions.get<|message|>{oops", ("{oops", "", [])),
]


@pytest.mark.parametrize(("template", "reply", "want"), REPLIES)
def test_a_reply_reads_the_same_however_its_markers_are_cut(marked, spelled, template, reply, want):
    for codec in (marked, spelled):
        assert joined(read(codec.with_template(TEMPLATES[template]), reply, tools=tools())) == want


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        ("hermes", "Look:\n" + CALL[:40]),
        ("hermes", CALL.replace('"Oslo"', "NaN")),
        ("hermes", '<tool_call>{"name": 3}</tool_call>'),
        ("hermes", '<tool_call>{"name": "get", "arguments": [1]}</tool_call>'),
        ("llama", '{"name": "Ada", "parameters": {}}'),
        ("mistral-list", "[TOOL_CALLS][]"),
        ("mistral", "[TOOL_CALLS]get"),
    ],
)
def test_what_is_no_whole_call_stays_text(marked, template, reply):
    assert joined(read(marked.with_template(TEMPLATES[template]), reply, tools=tools())) == (reply, "", [])


def test_text_and_calls_come_before_the_reply_ends(marked):
    deltas = read(marked.with_template(TEMPLATES["hermes"]), f"<think>Hm</think>Wait.\n{CALL}", tools=tools())
    assert [joined(deltas[:-1]), joined(deltas[-1:])] == [("Wait.", "Hm", [OSLO]), ("", "", [])]
    assert max(len(each.text + each.reasoning) for each in deltas) < 4


def test_without_tools_a_call_is_text_and_without_a_chat_so_is_reasoning(spelled):
    codec = spelled.with_template(TEMPLATES["hermes"])
    assert joined(read(codec, CALL)) == (CALL, "", [])
    assert joined(read(codec, "<think>a</think>", chat=False)) == ("<think>a</think>", "", [])


@pytest.mark.parametrize("template", [TEMPLATES["plain"], TEMPLATES["hermes"].replace("tools | tojson", "1")])
def test_another_template_says_that_tools_are_not_supported(marked, template):
    with pytest.raises(TextError, match="tools are not supported for this chat template"):
        reader(marked.with_template(template), tools=tools())


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"tools": [{"name": "get"}]}, "tool 0 must be"),
        ({"tools": [{"type": "function", "function": {"name": 'a"b'}}]}, "the name of tool 0"),
        ({"tools": tools() * 2}, "two tools are named 'get'"),
        ({"tools": tools(), "chat": False}, "need a prompt that goes through a chat template"),
        ({"tools": tools(), "tool_choice": "any"}, "tool_choice must be one of"),
        ({"tools": tools(), "tool_choice": {"function": {"name": "put"}}}, "'put', which is not among"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"schema": "{}"}, "as a mapping"),
    ],
)
def test_bad_arguments_are_named(marked, asked, message):
    with pytest.raises(ValueError, match=message):
        ReplyReader(marked.with_template(TEMPLATES["hermes"]), [1], 400, **asked)


def test_tools_take_the_template_named_for_them(tmp_path):
    named = [{"name": "default", "template": TEMPLATES["plain"]}, {"name": "tool_use", "template": TEMPLATES["hermes"]}]
    codec = make_codec(tmp_path, chat_template=named)
    assert "get_weather" in codec.render(QUESTION, tools=tools())
    assert codec.render(QUESTION) == "Is it warm?"
    assert joined(read(codec, CALL, tools=tools())).tool_calls == [OSLO]


@pytest.mark.parametrize(
    "call", [ToolCall("x", "get", '{"a": 1}'), {"function": {"name": "get", "arguments": '{"a":1}'}}]
)
def test_an_earlier_call_reaches_the_template_with_its_arguments_decoded(marked, call):
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    assert marked.with_template(TEMPLATES["mistral"]).render(messages, tools=[]) == '[TOOL_CALLS]get[ARGS]{"a": 1}'


def test_template_arguments_are_variables(marked):
    codec = marked.with_template("{{ effort }}")
    assert codec.render(QUESTION, template_args={"effort": "low"}) == "low"
    with pytest.raises(TextError, match="'messages' cannot be given"):
        codec.prompt_ids(QUESTION, template_args={"messages": []})
