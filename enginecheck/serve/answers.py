"""Replies in OpenAI's form, whole and as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Collection, Sequence
from typing import Any

from enginecheck.engine.serving.results import Completion, StreamEvent, TokenLogprob, Usage
from enginecheck.engine.serving.stream import Stream
from enginecheck.serve.errors import as_api_error, dumps
from enginecheck.text.replies.parts import ToolCall

Json = dict[str, Any]


class Choices(ABC):
    """The answer to one request. Each prompt has `n` of the `streams`. Logprobs leave the `unlisted` tokens out."""

    prefix: str  # of the id
    objects: tuple[str, str]  # the name of a whole answer, and of a chunk

    def __init__(
        self, model: str, streams: Sequence[Stream], n: int, logprobs: bool, unlisted: Collection[int]
    ) -> None:
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._streams, self._n, self._logprobs, self._unlisted = streams, n, logprobs, unlisted
        self._counts = [0] * len(streams)  # of the calls or characters that each choice has sent

    async def whole(self) -> Json:
        """Waits for every choice."""
        try:
            replies = [await stream for stream in self._streams]
        except Exception as error:
            raise as_api_error(error, started=True) from None
        choices = [self._choice(index, reply) for index, reply in enumerate(replies)]
        usage = self._usage([reply.usage for reply in replies])
        return {**self._head, "object": self.objects[0], "choices": choices, "usage": usage}

    async def events(self, include_usage: bool) -> AsyncIterator[str]:
        """One choice after another, although they are computed together. A failure ends it with an error event."""

        def chunk(choices: list[Json], usage: Json | None = None) -> str:
            fields = {**self._head, "object": self.objects[1], "choices": choices}
            return f"data: {dumps(fields | ({'usage': usage} if include_usage else {}))}\n\n"

        usages = []
        try:
            for index, stream in enumerate(self._streams):
                for opening in self._opening(index):
                    yield chunk([opening])
                async for event in stream:
                    if event.text or event.reasoning or event.tool_calls or event.logprobs or event.finish_reason:
                        yield chunk([self._choice(index, event)])
                    usages += [event.usage] if event.usage else []
        except Exception as error:
            yield as_api_error(error, started=True).event()
            return
        if include_usage:
            yield chunk([], self._usage(usages))
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, reply: Completion | StreamEvent) -> Json:
        listed = [each for each in reply.logprobs if each.id not in self._unlisted]
        logprobs = self._listing(index, listed) if self._logprobs else None
        return {
            "index": index,
            **self._content(index, reply),
            "logprobs": logprobs,
            "finish_reason": reply.finish_reason,
        }

    def _usage(self, usages: Sequence[Usage]) -> Json:
        firsts = usages[:: self._n]
        prompt, written = sum(each.prompt_tokens for each in firsts), sum(each.completion_tokens for each in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": written,
            "total_tokens": prompt + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)},
        }

    def _opening(self, index: int) -> list[Json]:
        return []

    @abstractmethod
    def _content(self, index: int, reply: Completion | StreamEvent) -> Json: ...

    @abstractmethod
    def _listing(self, index: int, tokens: Sequence[TokenLogprob]) -> Json: ...


class ChatChoices(Choices):
    """Of /v1/chat/completions."""

    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def _opening(self, index: int) -> list[Json]:
        return [
            {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        ]

    def _content(self, index: int, reply: Completion | StreamEvent) -> Json:
        calls = [_call(each) for each in reply.tool_calls]
        if isinstance(reply, StreamEvent):
            calls = [{"index": at, **call} for at, call in enumerate(calls, self._counts[index])]
            self._counts[index] += len(calls)
        parts = {"content": reply.text, "reasoning_content": reply.reasoning, "tool_calls": calls}
        given = {name: part for name, part in parts.items() if part}
        if isinstance(reply, StreamEvent):
            return {"delta": given}
        return {"message": {"role": "assistant", "content": None if calls else "", "refusal": None, **given}}

    def _listing(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        def entry(token: TokenLogprob) -> Json:
            return {"token": _spelled(token), "logprob": token.logprob, "bytes": list(token.bytes)}

        return {
            "content": [entry(each) | {"top_logprobs": [*map(entry, each.top)]} for each in tokens],
            "refusal": None,
        }


class TextChoices(Choices):
    """Of /v1/completions. `text_offset` counts from the start of the completion."""

    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def _content(self, index: int, reply: Completion | StreamEvent) -> Json:
        return {"text": reply.text}

    def _listing(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._counts[index])
            self._counts[index] += sum(byte & 0xC0 != 0x80 for byte in token.bytes)  # the bytes that begin a character
        best = [sorted((*each.top, each), key=lambda one: one.logprob) for each in tokens]
        return {
            "tokens": [*map(_spelled, tokens)],
            "token_logprobs": [each.logprob for each in tokens],
            "top_logprobs": [dict(reversed({_spelled(one): one.logprob for one in row}.items())) for row in best],
            "text_offset": offsets,
        }


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _spelled(token: TokenLogprob) -> str:
    """A token that is not whole characters is spelled as OpenAI spells it."""
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)
