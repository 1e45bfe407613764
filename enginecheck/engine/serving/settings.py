"""The settings of one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, kw_only=True)
class RequestSettings:
    """The keywords of `complete` and `stream`. A sampling setting that is None is off, which leaves greedy decoding."""

    max_tokens: int | None = 256  # None goes on until the context or the memory limit is full
    stop: str | Sequence[str] | None = ()
    ignore_eos: bool = False
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    checkpoint_defaults: bool = False  # the checkpoint's own values stand in for the sampling settings that are None
    logprobs: int | None = None  # report each token's log-probability, and so many of the likeliest tokens
    chat: bool | None = None
    images: Sequence[Any] = ()
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    schema: Any = None  # the JSON schema that the text must follow
    template_args: Mapping[str, Any] | None = None
    cache: bool = True  # whether the request reads and fills the prefix cache
    draft: bool = True  # whether a step may check tokens looked up in the context, which changes only the speed


def request_settings(given: Mapping[str, Any]) -> RequestSettings:
    """Raises TypeError for a keyword that is no setting. Most values are checked where they are used."""
    names = [each.name for each in fields(RequestSettings)]
    if unknown := sorted(given.keys() - names):
        raise TypeError(f"a request has no setting {unknown[0]!r}; it has {', '.join(names)}")
    for name in (each.name for each in fields(RequestSettings) if each.type is bool):
        if not isinstance(given.get(name, False), bool):
            raise ValueError(f"{name} must be True or False, not {given[name]!r}")
    return RequestSettings(**given)
