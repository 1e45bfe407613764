"""What a request gives back."""

from dataclasses import dataclass
from typing import Literal

from enginecheck.text.replies.parts import ToolCall

FinishReason = Literal["stop", "length", "tool_calls", "cancelled"]


@dataclass(frozen=True)
class Usage:
    """Counts of tokens. `cached_tokens` of the prompt came from the prefix cache, and were not computed."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability under the model, before penalties and temperature. `top` has the likeliest tokens."""

    id: int
    token: str
    bytes: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class StreamEvent:
    """What one token adds to a reply, which may be no text. Only the last event has `finish_reason` and `usage`."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(frozen=True)
class Completion:
    """A whole reply. `ids` and `logprobs` have every token that was drawn, a stop token too."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason
    usage: Usage
