"""Pieces of grammars, in llguidance's dialect of Lark."""

import json
from typing import Any

from enginecheck.text.replies.contract import Function, Schema

ANYTHING = "/(?s:.*)/"
GAP = "/[ \\n]{1,2}/"

# Unbounded white space lets a weak model write nothing else until its tokens run out.
_BLANKS = "[ \\t]|\\n[ \\t]{0,32}"

# llguidance follows references by recursion, and overflows its stack at about 4,000 levels. It takes quadratic time
# for optional properties.
_MOST_LEVELS = 1500
_MOST_OBJECTS = 2500


def literal(text: str) -> str:
    """A terminal for just this text."""
    return json.dumps(text)


def json_value(schema: Schema, strict: bool = True) -> str:
    """A value that follows the schema. Unless it is `strict`, keywords that llguidance lacks are passed over."""
    _require_bounded(schema)
    options = {"whitespace_pattern": _BLANKS, "lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def json_arguments(function: Function) -> str:
    """A function's arguments as one JSON object."""
    return json_value(function.parameters, function.strict)


def _require_bounded(schema: Schema) -> None:
    """A path through the references follows each at most once, so the sum of their depths bounds its length."""
    depths: dict[tuple[int, str], int] = {}
    waiting: list[tuple[Any, int, int]] = [(schema, 0, 0)]
    objects = 0
    while waiting:
        value, depth, base = waiting.pop()
        if isinstance(value, dict):
            objects, base = objects + 1, id(value) if isinstance(value.get("$id", value.get("id")), str) else base
            if isinstance(reference := value.get("$ref"), str):
                depths[base, reference] = max(depth, depths.get((base, reference), 0))
        items = value.values() if isinstance(value, dict) else value
        waiting += [(item, depth + 1, base) for item in items if isinstance(item, dict | list)]
    if objects > _MOST_OBJECTS:
        raise ValueError(f"the schema has {objects:,} objects, and the limit is {_MOST_OBJECTS:,}")
    if (levels := sum(depths.values())) > _MOST_LEVELS:
        raise ValueError(f"the schema's references may nest {levels:,} levels deep, and the limit is {_MOST_LEVELS:,}")
