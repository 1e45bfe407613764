"""From a prompt and its settings to a request, on the caller's thread, so that whatever is wrong raises there."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.generate import reply_tokens
from enginecheck.engine.decoder.prompts import prompt_tiles
from enginecheck.engine.decoder.sampling import Penalties, Sampler
from enginecheck.engine.decoder.session import ContextFull
from enginecheck.engine.serving.defaults import CheckpointDefaults
from enginecheck.engine.serving.reply import ReplyState
from enginecheck.engine.serving.request import Request
from enginecheck.engine.serving.scheduler import Scheduler
from enginecheck.engine.serving.settings import RequestSettings
from enginecheck.engine.serving.stream import Stream
from enginecheck.refusals.sizes import in_bytes
from enginecheck.text.errors import TextError
from enginecheck.text.replies.reader import ReplyReader

if TYPE_CHECKING:
    from enginecheck.engine.vision.vision import Tile
    from enginecheck.text.codec import Codec

AHEAD = 8  # the tokens by which `generate` may lead its reader


def start_stream(
    decoder: Decoder,
    scheduler: Scheduler,
    prompt: Any,
    settings: RequestSettings,
    defaults: Callable[[], CheckpointDefaults],
) -> Stream:
    """Queue a request for messages, a text or token ids."""
    if settings.checkpoint_defaults:
        settings = _with_defaults(settings, defaults())
    codec: Codec | None
    if _is_ids(prompt):
        ids, tiles, chat = _checked_ids(decoder, prompt, settings), list["Tile"](), False
        try:
            codec = decoder.tokenizer
        except TextError:
            if settings.stop or settings.schema is not None:
                raise
            codec = None
    else:
        codec = decoder.tokenizer
        ids, tiles = prompt_tiles(
            decoder, prompt, settings.chat, settings.images, tools=settings.tools, template_args=settings.template_args
        )
        templated = not isinstance(prompt, str) or codec.chat_template is not None
        chat = templated if settings.chat is None else settings.chat
    most = _most_tokens(decoder, scheduler, ids, settings)
    reader = None
    if codec:
        reader = ReplyReader(
            codec,
            ids,
            decoder.vocabulary,
            chat=chat,
            tools=settings.tools,
            tool_choice=settings.tool_choice,
            parallel_tool_calls=settings.parallel_tool_calls,
            schema=settings.schema,
        )
    if settings.ignore_eos and reader and reader.allowed() is not None:
        raise ValueError("ignore_eos cannot go with a schema or a choice of tools, which only a stop token can end")
    reply = ReplyState(settings, ids, most, decoder.vocabulary, codec, (codec or defaults()).stop_ids, reader)
    cached = settings.cache and scheduler.limits.prefixes > 0
    request = Request(decoder, decoder.laid_out(ids, tiles), tiles, reply, cached, drafts=settings.draft)
    return _submitted(scheduler, request)


def generate_text(decoder: Decoder, scheduler: Scheduler, prompt: Any, settings: RequestSettings) -> Iterator[str]:
    """The pieces of a reply's plain text. Nothing is computed before the first is asked for."""
    codec, (ids, tiles) = decoder.tokenizer, prompt_tiles(decoder, prompt, settings.chat, settings.images)
    most = _most_tokens(decoder, scheduler, ids, settings)
    reader = ReplyReader(codec, ids, decoder.vocabulary, chat=False)
    reply = ReplyState(settings, ids, most, decoder.vocabulary, codec, codec.stop_ids, reader)
    request = Request(decoder, decoder.laid_out(ids, tiles), tiles, reply, scheduler.limits.prefixes > 0, AHEAD)

    def pieces() -> Iterator[str]:
        with _submitted(scheduler, request) as events:
            for event in events:
                if event.text:
                    yield event.text
                if not event.finish_reason:
                    _ = decoder.backend  # raises if the engine was closed meanwhile

    return pieces()


def _submitted(scheduler: Scheduler, request: Request) -> Stream:
    stream = Stream(scheduler, request)  # first, so that it cancels the request if Ctrl-C comes next
    if request.reply.most:
        scheduler.submit(request)
    else:
        request.send(request.reply.ended("length"))
    return stream


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, np.ndarray | range) or (
        isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Integral)
    )


def _checked_ids(decoder: Decoder, prompt: Sequence[int], settings: RequestSettings) -> list[int]:
    if settings.chat or settings.tools or settings.template_args or len(settings.images):
        raise ValueError("a prompt of token ids takes no chat, tools, template_args or images")
    if np.ndim(prompt) == 1 and len(prompt) > decoder.context:
        raise ContextFull(f"the prompt has {len(prompt):,} tokens, and the context has room for {decoder.context:,}")
    ids: list[int] = decoder.laid_out(prompt, ()).ids.tolist()
    return ids


def _most_tokens(decoder: Decoder, scheduler: Scheduler, ids: list[int], settings: RequestSettings) -> int:
    """The reply's longest length. It fits into the memory limit alone, and so does not depend on other requests."""
    most, backend = reply_tokens(len(ids), settings.max_tokens, decoder.context), decoder.backend
    limit = scheduler.memory_limit(backend)
    room = bisect_right(range(1, decoder.context + 1), limit, key=backend.memory_bytes)
    if len(ids) > room:
        raise ContextFull(
            f"the prompt has {len(ids):,} tokens, and the context has room for {room:,} "
            f"within the memory limit of {in_bytes(limit)}"
        )
    return min(most, room - len(ids) + 1)


def _with_defaults(settings: RequestSettings, defaults: CheckpointDefaults) -> RequestSettings:
    if isinstance(defaults.sampling, str):
        raise ValueError(f"the checkpoint's sampling settings cannot be used: {defaults.sampling}")
    taken = {name: value for name, value in defaults.sampling.items() if getattr(settings, name) is None}
    try:
        Sampler(**{name: value for name, value in taken.items() if name != "repetition_penalty"})
        Penalties(0, (), taken.get("repetition_penalty"))
    except ValueError as error:
        raise ValueError(f"the checkpoint's sampling settings cannot be used: {error}") from None
    return replace(settings, **taken)
