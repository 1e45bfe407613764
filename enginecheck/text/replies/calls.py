"""The ways in which models write tool calls. Each has a reader, and a grammar that allows only what that reads."""

from collections.abc import Callable
from typing import Any, NamedTuple

from enginecheck.text.replies.contract import Contract, Function
from enginecheck.text.replies.cursor import MalformedCall, Reading, ReplyCursor
from enginecheck.text.replies.lark import json_arguments, literal
from enginecheck.text.replies.parameters import parameter_rules, read_parameters

Calls = list[tuple[Any, Any]]
"""The name and the arguments of each call, not yet checked."""


class CallFormat(NamedTuple):
    """`sample` is how a template of this format writes `probe(key="value")`, without white space."""

    sample: str
    opener: str  # the marker before calls; without one, they must begin the answer
    read: Callable[[ReplyCursor, Contract], Reading[Calls]]  # from after the opener
    rule: Callable[[Function], str]  # the grammar of one call
    between: str | None  # the text between two calls, if there may be several
    around: tuple[str, str] = ("", "")  # grammar before the first call and after the last


def _named(call: Any) -> tuple[Any, Any]:
    if not isinstance(call, dict):
        raise MalformedCall("a call is an object")
    return call.get("name"), call.get("arguments", call.get("parameters", {}))


def _close(cursor: ReplyCursor) -> Reading[None]:
    """A model may end its turn in place of the closing tag."""
    yield from cursor.skip_blanks()
    if cursor.at < len(cursor.text):
        yield from cursor.expect("</tool_call>")


def _read_hermes(cursor: ReplyCursor, _: Contract) -> Reading[Calls]:
    call = _named((yield from cursor.take_json("{")))
    yield from _close(cursor)
    return [call]


def _read_elements(cursor: ReplyCursor, contract: Contract) -> Reading[Calls]:
    yield from cursor.expect("<function=")
    name = yield from cursor.take_until(">")
    function = contract.functions.get(name)
    arguments = yield from read_parameters(cursor, function.parameters if function else {}, contract.constrains)
    yield from cursor.expect("</function>")
    yield from _close(cursor)
    return [(name, arguments)]


def _read_llama(cursor: ReplyCursor, contract: Contract) -> Reading[Calls]:
    """No marker sets a call apart from an answer in JSON, so it must name one of the tools."""
    call = yield from cursor.take_json("{")
    name, arguments = _named(call)
    if next(iter(call), None) not in ("name", "type") or not isinstance(name, str) or name not in contract.functions:
        raise MalformedCall("an answer")
    yield from cursor.skip(";")
    return [(name, arguments)]


def _read_mistral(cursor: ReplyCursor, _: Contract) -> Reading[Calls]:
    if (yield from cursor.sees("[")):
        return [_named(call) for call in (yield from cursor.take_json("["))]
    heading = yield from cursor.take_until("[ARGS]")
    return [(heading.partition("[CALL_ID]")[0].strip(), (yield from cursor.take_json("{")))]


def _rule(
    before: str, after: str = "", arguments: Callable[[Function], str] = json_arguments
) -> Callable[[Function], str]:
    """`before` is text, with NAME for the function's name. `after` is grammar."""
    return lambda function: f"{literal(before.replace('NAME', function.name))} {arguments(function)} {after}"


_ID = "/[0-9A-Za-z]{9}/"

LLAMA_START = '/\\s*\\{\\s*"(name|type)"/'
"""How each call that `_read_llama` takes begins."""

FORMATS = (
    CallFormat(  # Hermes, Qwen2.5, Qwen3
        '<tool_call>{"name":"probe","arguments":{"key":"value"}}</tool_call>',
        "<tool_call>",
        _read_hermes,
        _rule('\n{"name": "NAME", "arguments": ', literal("}\n</tool_call>")),
        "\n<tool_call>",
    ),
    CallFormat(  # Qwen3-Coder, Qwen3.5
        "<tool_call><function=probe><parameter=key>value</parameter></function></tool_call>",
        "<tool_call>",
        _read_elements,
        _rule("\n<function=NAME>", literal("\n</function>\n</tool_call>"), parameter_rules),
        "\n<tool_call>",
    ),
    CallFormat(  # Llama 3.1 to 3.3
        '<|end_header_id|>{"name":"probe","parameters":{"key":"value"}}<|',
        "",
        _read_llama,
        _rule('{"name": "NAME", "parameters": ', literal("}")),
        None,
    ),
    CallFormat(  # Mistral 7B, Nemo
        '[TOOL_CALLS][{"name":"probe","arguments":{"key":"value"}',
        "[TOOL_CALLS]",
        _read_mistral,
        _rule('{"name": "NAME", "arguments": ', f'(", \\"id\\": \\"" {_ID} "\\"")? "}}"'),
        ", ",
        ('" "? "["', '"]"'),
    ),
    CallFormat(  # Mistral Small 3.2
        '[TOOL_CALLS]probe[CALL_ID]123456789[ARGS]{"key":"value"}',
        "[TOOL_CALLS]",
        _read_mistral,
        _rule("NAME[CALL_ID]", arguments=lambda function: f'{_ID} "[ARGS]" {json_arguments(function)}'),
        "[TOOL_CALLS]",
    ),
    CallFormat(  # Ministral 3, Devstral
        '[TOOL_CALLS]probe[ARGS]{"key":"value"}', "[TOOL_CALLS]", _read_mistral, _rule("NAME[ARGS]"), "[TOOL_CALLS]"
    ),
)
