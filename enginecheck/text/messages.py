"""A caller's conversation as the plain data that transformers gives a chat template."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from enginecheck.text.errors import TextError

Messages = Sequence[Mapping[str, Any]]
"""A conversation: {"role": ..., "content": ...} for each message. Dataclasses and pydantic models work too."""

Tools = Sequence[Mapping[str, Any]]
"""Functions that the model may call, in OpenAI's form: {"type": "function", "function": {"name": ...}} for each."""

_RESERVED = ("messages", "tools", "add_generation_prompt")
_REASONING = ("reasoning_content", "thinking", "reasoning")


def normalised(messages: object, escape: Callable[[str], str] = str) -> list[dict[str, Any]]:
    """A copy without fields that are None, with reasoning under the names that templates read.

    Each text in it goes through `escape`.
    """
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise TextError("a prompt is a str, or a list of one or more messages")
    result = []
    for place, given in enumerate(messages):
        try:
            fields = _plain(given, escape)
        except RecursionError:
            raise TextError(f"message {place} is nested too deeply, or holds itself") from None
        if not (isinstance(fields, dict) and isinstance(fields.get("role"), str)):
            raise TextError(f"message {place} is not a mapping with a 'role'")
        message = {key: value for key, value in fields.items() if value is not None}
        content = (given if isinstance(given, Mapping) else message).get("content")
        if not (isinstance(content, str | list | tuple | Mapping | None) or message.get("tool_calls")):
            raise TextError(f"message {place} has no text as its 'content', but {type(content).__name__}")
        if name := next((name for name in _REASONING if name in message), None):
            message = {"thinking": message[name]} | message | {"reasoning_content": message[name]}
        result.append(message)
    return result


def template_variables(tools: object, arguments: object, escape: Callable[[str], str] = str) -> dict[str, Any]:
    """What a template gets beside the messages. Each text in it goes through `escape`."""
    if not isinstance(tools, list | tuple | None):
        raise TextError(f"tools must be a list, not {type(tools).__name__}")
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
        raise TextError("the template's arguments must be a mapping from names to values")
    if name := next((name for name in _RESERVED if name in arguments), None):
        raise TextError(f"{name!r} cannot be given as an argument of the template")
    try:
        return dict(_plain({**arguments, "tools": list(tools)} if tools else arguments, escape))
    except RecursionError:
        raise TextError("the tools or the template's arguments are nested too deeply, or hold themselves") from None


def with_decoded_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With earlier tool calls as templates expect them: `arguments` as a mapping, beside a `content`."""

    def decoded(call: Any, place: int) -> dict[str, Any]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise TextError(f"a tool call of message {place} has no name")
        arguments = function.get("arguments") or {}
        try:
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError) as error:
            raise TextError(f"the arguments of a tool call of message {place} are not JSON: {error}") from None
        identity = {"id": call["id"]} if call.get("id") else {}
        return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}

    return [
        {"content": ""} | each | {"tool_calls": [decoded(call, place) for call in each["tool_calls"]]}
        if each.get("tool_calls") and isinstance(each["tool_calls"], list | tuple)
        else {key: value for key, value in each.items() if key != "tool_calls"}
        for place, each in enumerate(messages)
    ]


def as_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """With each content that is a string as a list of one text part."""
    return [
        each | {"content": [{"type": "text", "text": each["content"]}]}
        if isinstance(each.get("content"), str)
        else each
        for each in messages
    ]


def _plain(value: Any, escape: Callable[[str], str]) -> Any:
    """JSON's types only: the methods of a caller's other objects, such as images, are not for a template to call."""
    if isinstance(value, str):
        return escape(str.__str__(value))  # an enum's value, not its name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, Mapping):
        return {_plain(key, str): _plain(item, escape) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, escape) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name), escape) for field in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):
        return _plain(value.model_dump(), escape)
    if type(value).__module__ == "numpy" and type(value).__name__ != "ndarray" and hasattr(value, "item"):
        return _plain(value.item(), escape)
    return f"<{type(value).__name__}>"
