"""What a request asks of its reply: the functions that it may call, and the schema of its answer."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from enginecheck.refusals.words import listed

Schema = dict[str, Any]

_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_CHOICES = ("auto", "none", "required")


class Function(NamedTuple):
    """A tool. If it is `strict`, its arguments must follow `parameters`."""

    name: str
    parameters: Schema
    strict: bool


@dataclass(frozen=True)
class Contract:
    """`choice` is "auto", "none" or "required". A `tool_choice` that names a function leaves only that one."""

    functions: Mapping[str, Function]
    choice: str
    parallel: bool
    schema: Schema | None

    @property
    def may_call(self) -> bool:
        """Whether tool calls are to be read from the reply."""
        return bool(self.functions) and self.choice != "none"

    @property
    def constrains(self) -> bool:
        """Whether it takes a grammar to keep the contract."""
        strict = any(each.strict for each in self.functions.values())
        return self.schema is not None or bool(
            self.functions and (strict or self.choice != "auto" or not self.parallel)
        )


def read_contract(tools: Any, choice: Any, parallel: Any, schema: Any) -> Contract:
    """From arguments in OpenAI's form. A schema may also be a pydantic model. Raises ValueError."""
    functions: dict[str, Function] = {}
    for place, tool in enumerate(tools or ()):
        function = _function(tool, place)
        if functions.setdefault(function.name, function) is not function:
            raise ValueError(f"two tools are named {function.name!r}")
    if not isinstance(parallel, bool):
        raise ValueError(f"parallel_tool_calls must be True or False, not {parallel!r:.60}")
    if isinstance(choice, Mapping) and isinstance(named := choice.get("function"), Mapping):
        if not isinstance(name := named.get("name"), str) or name not in functions:
            raise ValueError(f"tool_choice names {name!r:.60}, which is not among the tools")
        functions, choice, parallel = {name: functions[name]}, "required", False
    if not isinstance(choice, str) or choice not in _CHOICES:
        raise ValueError(f"tool_choice must be one of {listed(_CHOICES, 3)}, or name a function, not {choice!r:.60}")
    if choice == "required" and not functions:
        raise ValueError("tool_choice requires a call, and there are no tools")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    return Contract(functions, choice, parallel, None if schema is None else _schema(schema, "schema"))


def _function(tool: Any, place: int) -> Function:
    function = tool.get("function") if isinstance(tool, Mapping) and tool.get("type") == "function" else None
    if not isinstance(function, Mapping):
        raise ValueError(f'tool {place} must be {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}')
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise ValueError(f"the name of tool {place} must match {_NAME.pattern}, and is {name!r:.60}")
    given = function.get("parameters") or {"properties": {}, "additionalProperties": False}
    parameters = {"type": "object", **_schema(given, f"the parameters of {name}")}
    if parameters["type"] != "object" or not isinstance(parameters.get("properties", {}), dict):
        raise ValueError(f"the parameters of {name} must describe an object")
    return Function(name, parameters, bool(function.get("strict")))


def _schema(given: Any, what: str) -> Schema:
    """A copy, in JSON's own types."""
    if not isinstance(given, Mapping):
        raise ValueError(f"{what} must be a JSON schema as a mapping, not {type(given).__name__}")
    try:
        return dict(json.loads(json.dumps(dict(given), allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{what} cannot be written as JSON: {error}") from None
