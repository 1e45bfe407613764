"""A completion, read from either route's answer and either layout of logprobs."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from enginecheck.compare.endpoint.server import Server

Conversation = Sequence[Mapping[str, str]]

_MASKED = -1000.0  # servers write a probability of 0 as null, -9999 or the lowest float


class Scored(NamedTuple):
    """A token as the server gives it. `piece` is its bytes, and may be empty for a special token."""

    id: int | None
    piece: bytes
    logprob: float


class Generated(NamedTuple):
    """A token that the server chose, and its best tokens at that position, without those of probability 0."""

    chosen: Scored
    best: Sequence[Scored]


class Reply(NamedTuple):
    """A count is None, and `tokens` too, where the server does not give it."""

    text: str
    finish_reason: str | None
    prompt_tokens: int | None
    completion_tokens: int | None
    tokens: Sequence[Generated] | None

    @property
    def has_gaps(self) -> bool:
        """Whether tokens before the last one listed may be missing, as where a parser took reasoning out."""
        missing = (self.completion_tokens or 0) - len(self.tokens or ())
        if self.finish_reason != "stop":
            return missing > 0
        return missing > 1 and not _joined(self.tokens or ()).startswith(self.text.encode(errors="replace") or b"\0")


def complete(server: Server, prompt: str | Conversation, max_tokens: int, top: int = 0, **sampling: Any) -> Reply:
    """A text's completion or a conversation's, with the `top` logprobs. It sends only fields of OpenAI's API."""
    body = {"max_tokens": max_tokens, "temperature": 0, "top_p": 1, "seed": 0, "stream": False, **sampling}
    body |= {"frequency_penalty": 0, "presence_penalty": 0}
    if isinstance(prompt, str):
        route, body = "completions", body | {"prompt": prompt} | ({"logprobs": top} if top else {})
    else:
        wanted = {"logprobs": True, "top_logprobs": top} if top else {}
        route, body = "chat/completions", body | {"messages": prompt} | wanted
    answer = server.post(route, body)
    try:
        return _reply(answer, max_tokens)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
        raise server.error(
            f"answers /{route} with no completion: {server.shown(answer)}", "endpoint.malformed"
        ) from None


def _reply(answer: dict[str, Any], max_tokens: int) -> Reply:
    choice, usage = answer["choices"][0], answer.get("usage") or {}
    text = (choice["message"].get("content") if "message" in choice else choice["text"]) or ""
    counts = [_typed(usage.get(name) or 0, int) or None for name in ("prompt_tokens", "completion_tokens")]
    tokens = _tokens(choice.get("logprobs") or {})
    if len(tokens) > max_tokens + 1:  # the server ignores the limit
        return Reply("", "length", counts[0], None, tokens[:max_tokens])
    reason = _typed(choice.get("finish_reason") or "", str)
    reason = "stop" if reason in ("eos", "eos_token", "stop_sequence") else reason  # TGI's and Together's words
    return Reply(_typed(text, str), reason or None, counts[0], counts[1], tokens or None)


def _tokens(logprobs: dict[str, Any]) -> list[Generated]:
    if entries := logprobs.get("content"):
        return [_generated(_entry(each), [_entry(one) for one in each.get("top_logprobs") or ()]) for each in entries]
    # The legacy layout of /completions: parallel lists, with each position's best tokens as a mapping.
    names = logprobs.get("tokens") or []
    rows = zip(
        names, logprobs.get("token_logprobs") or [], logprobs.get("top_logprobs") or [{}] * len(names), strict=True
    )
    return [
        _generated(_scored(name, value), [_scored(*one) for one in (top or {}).items()]) for name, value, top in rows
    ]


def _generated(chosen: Scored, best: list[Scored]) -> Generated:
    possible = (each for each in best if each.logprob > _MASKED)
    return Generated(chosen, sorted(possible, key=lambda each: -each.logprob))


def _entry(entry: dict[str, Any]) -> Scored:
    token = _scored(entry.get("token") or "", entry["logprob"])
    if token.id is not None:
        return token
    if entry.get("id") is not None:
        token = token._replace(id=_typed(entry["id"], int))
    return token._replace(piece=bytes(_typed(entry["bytes"], list))) if entry.get("bytes") else token


def _scored(name: object, logprob: object) -> Scored:
    value = -math.inf if logprob is None else float(_typed(logprob, int, float))
    if not value < 1e-3:  # also NaN
        raise ValueError
    if type(name) is int:
        return Scored(_typed(name, int), b"", value)
    text: str = _typed(name, str)
    if numbered := re.fullmatch(r"token_id:([0-9]{1,9})", text):  # vLLM's --return-tokens-as-token-ids
        return Scored(int(numbered[1]), b"", value)
    if escaped := re.fullmatch(r"bytes:( ?)((?:\\x[0-9a-f]{2})+)", text):  # OpenAI's, for a part of a character
        return Scored(None, escaped[1].encode() + bytes.fromhex(escaped[2].replace("\\x", "")), value)
    return Scored(None, text.encode(errors="replace"), value)


def _typed(value: Any, *types: type) -> Any:
    if type(value) not in types or (types == (int,) and not 0 <= value < 1 << 31):
        raise TypeError
    return value


def _joined(tokens: Sequence[Generated]) -> bytes:
    return b"".join(each.chosen.piece for each in tokens)
