"""The parts of a reply."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class ToolCall:
    """A whole call. `arguments` is an object as JSON text. Calls that differ only in their random `id` are equal."""

    id: str = field(compare=False)
    name: str
    arguments: str


class Delta(NamedTuple):
    """What a token adds to a reply."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
