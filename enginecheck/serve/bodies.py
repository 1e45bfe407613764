"""The fields of each request. One that is not here, or a value that is not honoured, is an error."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from enginecheck.serve.errors import ApiError

MOST_CHOICES = 64  # prompts times `n`


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


class Fields(BaseModel):
    """A JSON object. A field that is null asks for nothing, and counts as absent."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Body(Fields):
    """What all requests share."""

    model: str | None = None
    user: str | None = None  # the caller's own label

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Raises ApiError, with the first field at fault."""
        try:
            given = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        if not isinstance(given, dict):
            raise ApiError("the body must be a JSON object")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            fault = error.errors(include_url=False, include_input=False)[0]
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in fault["loc"])[1:]
        if fault["type"] == "extra_forbidden":
            raise ApiError(f"{param} is not supported", param, code="unsupported_parameter")
        raise ApiError(f"{param}: {fault['msg']:.300}", param)


class ImageUrl(Fields):
    url: str
    detail: Literal["auto"] = "auto"


class TextPart(Fields):
    type: Literal["text"]
    text: str


class ImagePart(Fields):
    type: Literal["image_url"]
    image_url: ImageUrl


class CalledFunction(Fields):
    name: str
    arguments: str
    parsed_arguments: Any = Field(None, exclude=True)  # the openai client's own copy


class EarlierCall(Fields):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(None, exclude=True)  # left over from a stream


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None, BeforeValidator(_as_parts)
    ] = Field(None, exclude=True)
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    annotations: list[Any] = Field([], max_length=0, exclude=True)
    parsed: Any = Field(None, exclude=True)  # the openai client's own copy


class OfferedFunction(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class OfferedTool(Fields):
    type: Literal["function"]
    function: OfferedFunction


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    value: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is enforced either way


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class SamplingBody(Body):
    """What both routes that generate share. The library checks the ranges that are not given here."""

    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], BeforeValidator(_as_list)] = Field(
        [], max_length=16
    )
    seed: int | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: ResponseFormat | None = None
    # vLLM's additions
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    ignore_eos: bool = False


class ChatBody(SamplingBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=1 << 14, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[OfferedTool] = Field([], max_length=128)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = []


class CompletionBody(SamplingBody):
    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)] = Field(min_length=1, max_length=MOST_CHOICES)
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: Literal[False] = False
    best_of: Literal[1] = 1


class EmbeddingBody(Body):
    input: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = Field(
        min_length=1, max_length=2048
    )
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
