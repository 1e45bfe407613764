"""What the layouts of a reply share."""

import json
import secrets
import string
from typing import Any, Protocol

from enginecheck.text.lexicon import Lexicon
from enginecheck.text.replies.contract import Contract
from enginecheck.text.replies.cursor import MalformedCall, Reading, ReplyCursor
from enginecheck.text.replies.parts import Delta, ToolCall

_MARKERS = "<think> </think> <tool_call> </tool_call> <|end|> <|call|> [THINK] [/THINK] [TOOL_CALLS] [CALL_ID] [ARGS]"
_MARKER_TEXTS = frozenset(_MARKERS.split())


class Transcript:
    """The parts of a reply that have been read and not yet handed on."""

    def __init__(self) -> None:
        self._new = Delta()
        self.has_text = self.has_calls = False

    def take(self) -> Delta:
        """What was added since the last time."""
        new, self._new = self._new, Delta()
        return new

    def text(self, text: str) -> None:
        """Add to the answer."""
        self._new = self._new._replace(text=self._new.text + text)
        self.has_text |= bool(text)

    def reasoning(self, text: str) -> None:
        """Add to the reasoning."""
        self._new = self._new._replace(reasoning=self._new.reasoning + text)

    def calls(self, calls: list[tuple[Any, Any]]) -> None:
        """Add all of the calls, or raise ValueError."""
        if not calls or not all(isinstance(name, str) and name and isinstance(given, dict) for name, given in calls):
            raise MalformedCall("a call has a name and an object of arguments")
        made = [ToolCall(_id(), name, json.dumps(given, ensure_ascii=False, allow_nan=False)) for name, given in calls]
        self._new = self._new._replace(tool_calls=(*self._new.tool_calls, *made))
        self.has_calls = True


class ReplyLayout(Protocol):
    """How a model arranges its reasoning, its answer and its calls."""

    def read(self, cursor: ReplyCursor, contract: Contract, out: Transcript) -> Reading[None]:
        """Read a whole reply. A call that is malformed or cut short stays text."""

    def grammar(self, contract: Contract) -> str:
        """The replies that keep the contract."""


def marker(lexicon: Lexicon, token: int) -> str:
    """The text of a control token that gives a reply its structure. Plain text leaves such a token out."""
    text = lexicon.added.get(token, "")
    return text if text in _MARKER_TEXTS and token in lexicon.control and token not in lexicon.stop_ids else ""


def _id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
