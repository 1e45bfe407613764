"""From what a caller gives, to a decoder's feed: a prompt with pictures, or the arrays of transformers' processor."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from enginecheck.engine.decoder.decoder import Decoder
from enginecheck.engine.decoder.session import Feed, Logits
from enginecheck.engine.vision.messages import without_pictures
from enginecheck.engine.vision.vision import TOKEN_TYPES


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


def forward_with_pictures(decoder: Decoder, inputs: Mapping[str, Any]) -> Logits:
    """[batch, tokens, vocabulary], with zeros where `attention_mask` is 0. The pictures go to the rows in turn."""
    vision = decoder.vision
    tiles = vision.tiles({name: value for name, value in inputs.items() if name != "input_ids"})
    ids = np.asarray(inputs.get("input_ids"))
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size:
        raise ValueError(f"input_ids must be whole numbers of [batch, tokens], not {ids.dtype} of {list(ids.shape)}")

    def like_ids(default: int, *names: str) -> Any:
        name = next((name for name in names if inputs.get(name) is not None), None)
        if name and np.shape(inputs[name]) != ids.shape:
            raise ValueError(f"{name} is {list(np.shape(inputs[name]))}, and input_ids {list(ids.shape)}")
        return np.asarray(inputs[name]) if name else np.full(ids.shape, default)

    masks, types = like_ids(1, "attention_mask") != 0, like_ids(0, *TOKEN_TYPES)
    ends = np.cumsum([0, *(tile.tokens for tile in tiles)])
    counts = np.cumsum([0, *((ids == vision.splice.token) & masks).sum(1)])
    if counts[-1] != ends[-1]:
        token = vision.splice.token
        raise ValueError(f"input_ids holds {counts[-1]:,} image tokens ({token}), and the pictures make {ends[-1]:,}")
    out, firsts = np.zeros((*ids.shape, decoder.vocabulary), np.float32), np.searchsorted(ends, counts)
    for row, mask in enumerate(masks):
        own = tiles[firsts[row] : firsts[row + 1]]
        out[row, mask] = decoder.outputs(decoder.with_tiles(ids[row, mask], own, unmasked=types[row, mask] == 1))[0]
    return out
