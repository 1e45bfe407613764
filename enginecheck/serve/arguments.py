"""From a request's body to the prompts and settings of `engine.stream`."""

import base64
import io
import re
from typing import Any

from PIL import Image

from enginecheck.serve.bodies import (
    MOST_CHOICES,
    ChatBody,
    ChatMessage,
    CompletionBody,
    ImagePart,
    SamplingBody,
    TextPart,
)
from enginecheck.serve.errors import ApiError
from enginecheck.text.codec import Codec

MOST_PIXELS = 1 << 25  # in all pictures of a request, since a few kilobytes of PNG can unpack to gigabytes

_DATA_URL = re.compile(r"data:[^,]*;base64,")
_AS_GIVEN = {"max_tokens", "stop", "presence_penalty", "frequency_penalty", "min_p", "repetition_penalty", "ignore_eos"}


def sampling_settings(body: SamplingBody, checkpoint_defaults: bool, vocabulary: int) -> dict[str, Any]:
    """The settings that both routes share, but for the seed."""
    if body.stream_options and not body.stream:
        raise ApiError("stream_options needs stream to be true", "stream_options")
    temperature = 1.0 if body.temperature is None and not checkpoint_defaults else body.temperature
    return body.model_dump(include=_AS_GIVEN) | {
        "temperature": 0.0 if body.top_p == 0 else temperature,
        "top_p": body.top_p or None,
        "top_k": vocabulary if body.top_k in (-1, 0) else body.top_k,  # both mean no limit
        "logit_bias": {int(token): bias for token, bias in body.logit_bias.items()},
        "checkpoint_defaults": checkpoint_defaults,
        "schema": _schema(body),
    }


def completion_arguments(body: CompletionBody) -> tuple[list[Any], dict[str, Any]]:
    """The prompts, and this route's own settings."""
    for prompt in body.prompt:
        if not (isinstance(prompt, str) or (isinstance(prompt, list) and {*map(type, prompt)} == {int})):
            raise ApiError("prompt must be a string, a list of token ids, or a list of either", "prompt")
    if len(body.prompt) * body.n > MOST_CHOICES:
        raise ApiError(f"the prompts times n may be at most {MOST_CHOICES}", "n")
    return body.prompt, {"chat": False, "logprobs": body.logprobs}


def chat_arguments(body: ChatBody, codec: Codec) -> tuple[list[Any], dict[str, Any]]:
    """The one prompt, and this route's own settings."""
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
    if len(limits := {body.max_tokens, body.max_completion_tokens} - {None}) > 1:
        raise ApiError("max_tokens and max_completion_tokens differ", "max_tokens")
    words = set(re.findall(r"\w+", (codec.for_tools() if body.tools else codec).chat_template or ""))
    variables = body.chat_template_kwargs | body.model_dump(include={"reasoning_effort"}, exclude_none=True)
    for name in variables:
        if name not in words:
            param = f"chat_template_kwargs.{name:.60}" if name in body.chat_template_kwargs else name
            raise ApiError(f"this model's chat template does not read {name:.60}", param, code="unsupported_parameter")
    tools = [tool.model_dump(exclude_none=True) for tool in body.tools]
    if "description" in words:  # OpenAI's is optional, and such a template needs one
        for tool in tools:
            tool["function"].setdefault("description", "")
    pictures = _PictureReader()
    messages = [_message(each, f"messages[{at}]", words, pictures) for at, each in enumerate(body.messages)]
    return [messages], {
        "max_tokens": next(iter(limits), None),
        "logprobs": (body.top_logprobs or 0) if body.logprobs else None,
        "tools": tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "template_args": variables,
    }


class _PictureReader:
    """Gives the library only bytes: it would take a string for the path of a file on this machine."""

    def __init__(self) -> None:
        self._pixels = 0

    def part(self, part: ImagePart, param: str) -> dict[str, Any]:
        if not (start := _DATA_URL.match(part.image_url.url)):
            raise ApiError("a picture must be a base64 data: URL; the server opens no file and fetches nothing", param)
        try:
            data = base64.b64decode(part.image_url.url[start.end() :])
            with Image.open(io.BytesIO(data), formats=("JPEG", "PNG", "WEBP", "GIF")) as image:
                self._pixels += image.width * image.height
        except Image.DecompressionBombError:
            self._pixels = MOST_PIXELS + 1
        except (ValueError, OSError, SyntaxError):
            raise ApiError("the data: URL holds no JPEG, PNG, WebP or GIF in base64", param) from None
        if self._pixels > MOST_PIXELS:
            raise ApiError(f"the pictures have more than {MOST_PIXELS:,} pixels", param)
        return {"type": "image", "image": data}


def _message(message: ChatMessage, param: str, words: set[str], pictures: _PictureReader) -> dict[str, Any]:
    """`words` are those of the chat template."""
    if message.content is None and not (
        message.role == "assistant" and (message.tool_calls or message.reasoning_content)
    ):
        raise ApiError(f"{param} has no content", f"{param}.content")
    if (message.tool_calls or message.role == "tool") and not words & {"tool_calls", "tools", "tool"}:
        raise ApiError("tool calls are not supported for this chat template", param, code="unsupported_parameter")
    parts = message.content or []
    texts = [part.text for part in parts if isinstance(part, TextPart)]
    content: Any = "\n".join(texts)  # most templates take only a string
    if len(texts) < len(parts):
        where = f"{param}.content"
        content = [pictures.part(part, where) if isinstance(part, ImagePart) else part.model_dump() for part in parts]
    role = "system" if message.role == "developer" and "developer" not in words else message.role
    return message.model_dump(exclude_none=True) | {"role": role, "content": content}


def _schema(body: SamplingBody) -> dict[str, Any] | None:
    if not (asked := body.response_format):
        return None
    if (asked.type == "json_schema") != (asked.json_schema is not None):
        raise ApiError("json_schema is needed for that type, and for no other", "response_format.json_schema")
    if asked.json_schema:
        return asked.json_schema.value
    return {"type": "object"} if asked.type == "json_object" else None
