"""From a prompt, which may hold pictures, to a decoder's first feed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.history import Feed
from enginecheck.engine.vision.messages import without_pictures


def prompt_feed(
    decoder: Decoder, prompt: Any, chat: bool | None = None, images: Sequence[Any] = ()
) -> tuple[list[int], Callable[[], Feed]]:
    """The ids to generate from, and a call that runs the tower for them. Whatever is wrong raises before that.

    `images` go before a string as the parts of one message. Without a chat template, it must hold their placeholders.
    """
    codec, (prompt, pictures) = decoder.tokenizer, without_pictures(prompt)
    if not isinstance(images, list | tuple) or (images and not isinstance(prompt, str)):
        raise ValueError("images is a list of pictures for a prompt that is a string; messages hold theirs as parts")
    if not (pictures := [*pictures, *images]):
        ids = codec.prompt_ids(prompt, chat=chat, room=decoder.context)
        return ids, partial(decoder.with_tiles, ids, ())
    if images and (codec.chat_template is not None if chat is None else chat):
        prompt = [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]}]
    ids, tiles = decoder.vision.prompt(codec, prompt, pictures, chat, decoder.context)
    return ids, partial(decoder.with_tiles, ids, tiles)
