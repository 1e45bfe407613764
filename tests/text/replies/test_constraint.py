"""Whatever a model draws under a constraint keeps the request's contract, as jsonschema judges it."""

import json

import jsonschema
import pydantic
import pytest

from tests.replies import SCHEMAS, TEMPLATES, WEATHER, drawn, joined, make_codec, read, reader, tools

CALLING = [name for name in TEMPLATES if name != "plain"]

CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(1000)}}


def check_calls(reply):
    for name, arguments in reply.tool_calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("template", TEMPLATES)
def test_an_answer_follows_its_schema(marked, template):
    codec = marked.with_template(TEMPLATES[template])
    for seed in range(3):
        jsonschema.validate(json.loads(drawn(codec, seed, schema=WEATHER).text), WEATHER)


@pytest.mark.parametrize("template", CALLING)
def test_a_required_call_follows_its_parameters(marked, template):
    codec = marked.with_template(TEMPLATES[template])
    for seed, choice in enumerate(["required", "required", {"function": {"name": "get_weather"}}]):
        reply = drawn(codec, seed, tools=tools(), tool_choice=choice)
        check_calls(reply)
        assert reply.tool_calls
        assert not reply.text
    assert [name for name, _ in reply.tool_calls] == ["get_weather"]


@pytest.mark.parametrize("template", CALLING)
def test_strict_tools_leave_the_choice_to_the_model(marked, template):
    codec = marked.with_template(TEMPLATES[template])
    for seed in range(4):
        check_calls(reply := drawn(codec, seed, tools=tools(strict=True), parallel_tool_calls=False))
        assert len(reply.tool_calls) <= 1


@pytest.mark.parametrize(
    ("asked", "reply"),
    [
        ({"tools": tools(strict=True)}, 'So <tool_call>\n{"name": "get", "arguments": {"a": 1}}\n</tool_call>'),
        ({"tools": tools(), "tool_choice": "none"}, "So <tool_call> x"),
        ({"schema": {"type": "object"}}, "{" + " " * 40 + "}"),
        ({"schema": {"type": "object", "x-guidance": {"whitespace_pattern": "x"}}}, "{x}"),
    ],
)
def test_a_reply_that_breaks_the_contract_is_not_allowed(spelled, asked, reply):
    with pytest.raises(ValueError, match="cannot be enforced"):
        read(spelled.with_template(TEMPLATES["hermes"]), reply, **asked)


def test_reasoning_may_come_first_and_a_marker_in_a_string_is_text(marked):
    answer = '"<tool_call>{\\"name\\": \\"get\\"}</tool_call>"'
    codec = marked.with_template(TEMPLATES["hermes"])
    got = read(codec, f"<think>No JSON.</think>\n\n{answer}", tools=tools(), schema={"type": "string"})
    assert joined(got) == (answer, "No JSON.", [])


def test_forced_text_survives_a_tokenizer_that_would_change_it(tmp_path):
    class Fixed(pydantic.BaseModel):
        name: str = pydantic.Field(pattern="^a ▁ </s> é$")
        model_config = {"extra": "forbid"}

    for kind in ("characters", "bytes"):
        codec = make_codec(tmp_path / kind, kind, chat_template=TEMPLATES["plain"])
        assert json.loads(drawn(codec, 0, schema=Fixed).text) == {"name": "a ▁ </s> é"}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ({"$ref": "other.json"}, "does not fetch"),
        ({"type": 3}, "cannot be enforced"),
        (CHAIN, "references may nest"),
        ({"properties": {str(n): {} for n in range(3000)}}, "3,002 objects"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_at_once(marked, schema, message):
    with pytest.raises(ValueError, match=message):
        reader(marked.with_template(TEMPLATES["plain"]), schema=schema)


def test_a_dead_end_is_an_error_and_not_the_end_of_the_reply(marked):
    with pytest.raises(ValueError, match="cannot be enforced"):
        drawn(marked.with_template(TEMPLATES["plain"]), 0, schema={"$ref": "#"})
