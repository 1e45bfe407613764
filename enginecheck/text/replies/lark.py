"""Pieces of grammars, in llguidance's dialect of Lark."""

import json

from enginecheck.text.replies.contract import Function, Schema

ANYTHING = "/(?s:.*)/"
GAP = "/[ \\n]{1,2}/"

# Unbounded white space lets a weak model write nothing else until its tokens run out.
_BLANKS = "[ \\t]|\\n[ \\t]{0,32}"


def literal(text: str) -> str:
    """A terminal for just this text."""
    return json.dumps(text)


def json_value(schema: Schema, strict: bool = True) -> str:
    """A value that follows the schema. Unless it is `strict`, keywords that llguidance lacks are passed over."""
    options = {"whitespace_pattern": _BLANKS, "lenient": not strict, "coerce_one_of": not strict}
    return "%json " + json.dumps({**schema, "x-guidance": options})


def json_arguments(function: Function) -> str:
    """A function's arguments as one JSON object."""
    return json_value(function.parameters, function.strict)
