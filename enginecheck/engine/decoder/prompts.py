"""From a prompt, which may hold pictures, to a decoder's first feed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.history import Feed
from enginecheck.engine.vision.messages import without_pictures

if TYPE_CHECKING:
    from enginecheck.engine.vision.vision import Tile


def prompt_feed(
    decoder: Decoder, prompt: Any, chat: bool | None = None, images: Sequence[Any] = ()
) -> tuple[list[int], Callable[[], Feed]]:
    """The ids to generate from, and a call that runs the tower for them. Whatever is wrong raises before that."""
    ids, tiles = prompt_tiles(decoder, prompt, chat, images)
    return ids, partial(decoder.with_tiles, ids, tiles)


def prompt_tiles(
    decoder: Decoder, prompt: Any, chat: bool | None = None, images: Sequence[Any] = (), **template: Any
) -> "tuple[list[int], list[Tile]]":
    """The ids to generate from, and the tiles of the pictures among them. `template` is for `Codec.prompt_ids`.

    `images` go before a string as the parts of one message. Without a chat template, it must hold their placeholders.
    """
    codec, (prompt, pictures) = decoder.tokenizer, without_pictures(prompt)
    if not isinstance(images, list | tuple) or (images and not isinstance(prompt, str)):
        raise ValueError("images is a list of pictures for a prompt that is a string; messages hold theirs as parts")
    if not (pictures := [*pictures, *images]):
        return codec.prompt_ids(prompt, chat=chat, room=decoder.context, **template), []
    if images and (codec.chat_template is not None if chat is None else chat):
        prompt = [{"role": "user", "content": [*({"type": "image"} for _ in images), {"type": "text", "text": prompt}]}]
    return decoder.vision.prompt(codec, prompt, pictures, chat, decoder.context, **template)
