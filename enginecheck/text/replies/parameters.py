"""Arguments as `<parameter=name>` elements, as Qwen3-Coder and Qwen3.5 write them. Only a schema tells their types."""

import json
from typing import Any

from enginecheck.refusals.words import listed
from enginecheck.text.replies.contract import Function, Schema
from enginecheck.text.replies.cursor import Reading, ReplyCursor
from enginecheck.text.replies.lark import json_value, literal

_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_OF_OBJECTS = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # the templates write these with `| string`
_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    str: {"string"},
    type(None): {"null"},
}
_MOST_CHARACTERS = 1 << 22  # each parameter's grammar repeats the whole schema


def read_parameters(cursor: ReplyCursor, root: Schema, constrained: bool) -> Reading[dict[str, Any]]:
    """The arguments. If `parameter_rules` has `constrained` them, all but bare strings are JSON."""
    arguments: dict[str, Any] = {}
    while (yield from cursor.skip("<parameter=")):
        name = yield from cursor.take_until(">\n" if constrained else ">")
        schema = root.get("properties", {}).get(name)
        if constrained:
            text = yield from cursor.take_until("\n</parameter>")
            arguments[name] = text if _is_bare(schema) else json.loads(text)
        else:
            text = yield from cursor.take_until("</parameter>")
            arguments[name] = _typed(text.removeprefix("\n").removesuffix("\n"), _types(schema, root, set()))
    return arguments


def parameter_rules(function: Function) -> str:
    """The grammar of the arguments, in the schema's order. It needs the rule `bare`, a string and its closing tag."""
    root = function.parameters
    properties, required = root.get("properties", {}), root.get("required", [])
    if not isinstance(required, list):
        raise ValueError(f"`required` in the parameters of {function.name} must be a list")
    unlisted = [name for name in required if not isinstance(name, str) or name not in properties]
    if function.strict and (other := sorted(root.keys() - _OF_OBJECTS - _ANNOTATIONS) or unlisted):
        raise ValueError(f"this chat template cannot hold {function.name} to {listed([*map(str, other)], 3)}")
    moved = json.dumps(root).replace('"$ref": "#', '"$ref": "#/$defs/root')
    if len(moved) * len(properties) > _MOST_CHARACTERS:
        raise ValueError(f"the parameters of {function.name} are too many to be enforced")
    rules = []
    for name, schema in properties.items():
        closing = literal("\n</parameter>")
        if not _is_bare(schema):
            pointer = "#/$defs/root/properties/" + name.replace("~", "~0").replace("/", "~1")
            value = json_value({"$defs": {"root": json.loads(moved)}, "$ref": pointer}, function.strict) + " " + closing
        else:
            value = f"({' | '.join(map(literal, schema['enum']))}) {closing}" if "enum" in schema else "bare"
        opening = literal(f"\n<parameter={name}>\n")
        rules.append(f"({opening} {value})" + "?" * (name not in required))
    return " ".join(rules)


def _is_bare(schema: Any) -> bool:
    """Whether it takes any string, or one of some strings of one line."""
    if (
        not isinstance(schema, dict)
        or schema.get("type") != "string"
        or schema.keys() - _ANNOTATIONS - {"type", "enum"}
    ):
        return False
    choices = schema.get("enum", ["any"])
    return bool(choices) and isinstance(choices, list) and all(type(c) is str and c and "\n" not in c for c in choices)


def _typed(text: str, types: set[str]) -> Any:
    try:
        value = json.loads(_PYTHON.get(text, text))
    except (ValueError, RecursionError):
        return text
    is_text = isinstance(value, str) or ("string" in types and not types & _TYPES[type(value)])
    return text if is_text else value


def _types(schema: Any, root: Schema, seen: set[str]) -> set[str]:
    """The names of the types that a schema allows, as far as it says."""
    if not isinstance(schema, dict):
        return set()

    def items(key: str) -> list[Any]:
        return value if isinstance(value := schema.get(key, []), list) else [value]

    found = {name for name in items("type") if isinstance(name, str)}
    found = found.union(*(_TYPES[type(value)] for value in (*items("enum"), *items("const"))))
    others = [*items("anyOf"), *items("oneOf"), *items("allOf")]
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        seen.add(reference)
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        others.append(target)
    return found.union(*(_types(each, root, seen) for each in others))
