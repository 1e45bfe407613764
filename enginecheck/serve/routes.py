"""What each route does with a request's body."""

import base64
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from anyio import CapacityLimiter, to_thread
from starlette.responses import Response, StreamingResponse

from enginecheck.engine.engine import Engine
from enginecheck.serve.answers import ChatChoices, Choices, Json, TextChoices
from enginecheck.serve.arguments import chat_arguments, completion_arguments, sampling_settings
from enginecheck.serve.bodies import Body, ChatBody, CompletionBody, EmbeddingBody, SamplingBody
from enginecheck.serve.errors import ApiError, json_response

_Body = TypeVar("_Body", bound=Body)

_EMBEDDED_AT_ONCE = 32  # between two such batches, other requests get their turn, and a disconnect is noticed
_PREPARED_AT_ONCE = 4  # requests that are parsed and tokenised, each of which may take much memory


class ModelRoutes:
    """The routes of one model. A handler's `ExitStack` is closed when its answer is sent or its client has gone."""

    def __init__(self, engine: Engine, name: str, checkpoint_defaults: bool) -> None:
        self._engine, self._name, self._checkpoint_defaults = engine, name, checkpoint_defaults
        self._created = int(time.time())
        self._preparing, self._embedding = CapacityLimiter(_PREPARED_AT_ONCE), CapacityLimiter(1)
        self._tasks = {"embed"} & set(engine.tasks) | ({"generate"} if _streams(engine) else set())
        if not self._tasks:
            raise ValueError("only language models and text embedding models can be served; use `enginecheck run`")
        self._codec = engine.tokenizer

    def health(self) -> Json:
        """With the scheduler's counts, if there is one."""
        return {"status": "ok", **(self._engine.stats()._asdict() if "generate" in self._tasks else {})}

    def model(self, name: str | None = None) -> Json:
        """The model's entry. Raises ApiError if it is not the one that is named."""
        if name not in (None, self._name):
            message = f"the model {name!r:.100} does not exist; this server has {self._name!r}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        entry = {"id": self._name, "object": "model", "created": self._created, "owned_by": "enginecheck"}
        return entry | {"max_model_len": self._engine.context}

    async def chat(self, data: bytes, stack: ExitStack) -> Response:
        """POST /v1/chat/completions."""
        body = await self._parsed(ChatBody, data, "generate")
        return await self._answer(
            body, lambda: self._start(ChatChoices, body, *chat_arguments(body, self._codec), stack)
        )

    async def completions(self, data: bytes, stack: ExitStack) -> Response:
        """POST /v1/completions."""
        body = await self._parsed(CompletionBody, data, "generate")
        return await self._answer(body, lambda: self._start(TextChoices, body, *completion_arguments(body), stack))

    async def embeddings(self, data: bytes, _: ExitStack) -> Response:
        """POST /v1/embeddings. An input that would be cut short is an error, as it is at OpenAI."""
        body = await self._parsed(EmbeddingBody, data, "embed")
        counts = await to_thread.run_sync(self._engine.embedding_lengths, body.input, limiter=self._preparing)
        vectors: list[Any] = []
        for start in range(0, len(body.input), _EMBEDDED_AT_ONCE):
            texts = body.input[start : start + _EMBEDDED_AT_ONCE]
            vectors += list(await to_thread.run_sync(self._engine.embed, texts, limiter=self._embedding))
            if body.dimensions not in (None, size := len(vectors[0])):
                raise ApiError(f"this model's vectors have {size} dimensions", "dimensions", code="unsupported_value")
        return await to_thread.run_sync(self._vectors, vectors, body.encoding_format, sum(counts))

    def _vectors(self, vectors: list[Any], encoding: str, tokens: int) -> Response:
        def encoded(vector: Any) -> Any:
            return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4")).decode()

        rows = [{"object": "embedding", "index": at, "embedding": encoded(each)} for at, each in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_response({"object": "list", "data": rows, "model": self._name, "usage": usage})

    async def _parsed(self, kind: type[_Body], data: bytes, task: str) -> _Body:
        body = await to_thread.run_sync(kind.parse, data, limiter=self._preparing)
        self.model(body.model)
        if task not in self._tasks:
            raise ApiError(f"the model {self._name!r} cannot {task}", "model")
        return body

    def _start(
        self, kind: type[Choices], body: SamplingBody, prompts: list[Any], own: dict[str, Any], stack: ExitStack
    ) -> Choices:
        settings = sampling_settings(body, self._checkpoint_defaults, self._engine.vocabulary or 0) | own
        seeds = [None if body.seed is None else (body.seed + number) % (1 << 64) for number in range(body.n)]
        started = (self._engine.stream(prompt, **settings, seed=seed) for prompt in prompts for seed in seeds)
        streams = [stack.enter_context(stream) for stream in started]
        unlisted = () if body.ignore_eos else self._codec.stop_ids
        return kind(self._name, streams, body.n, settings["logprobs"] is not None, unlisted)

    async def _answer(self, body: SamplingBody, start: Callable[[], Choices]) -> Response:
        """Whatever is wrong with a request raises in `start`, while a status can still be sent."""
        choices = await to_thread.run_sync(start, limiter=self._preparing)
        if not body.stream:
            return json_response(await choices.whole())
        events = choices.events(bool(body.stream_options and body.stream_options.include_usage))
        return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


def _streams(engine: Engine) -> bool:
    """An encoder-decoder generates too, but has no scheduler."""
    try:
        engine.stats()
    except TypeError:
        return False
    return True
