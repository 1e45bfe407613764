"""The pictures in a conversation, in transformers' spelling or in OpenAI's."""

import base64
import io
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL import Image

_IMAGES = ("image", "image_url", "input_image")
_OTHERS = ("audio", "audio_url", "input_audio", "video", "video_url")


def without_pictures(prompt: Any) -> tuple[Any, list[Any]]:
    """A copy in which each image part is only `{"type": "image"}`, and the pictures that those held."""
    if not isinstance(prompt, list | tuple):
        return prompt, []
    messages, pictures = list(prompt), []
    for place, message in enumerate(prompt):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            parts = list(message["content"])
            for index, part in enumerate(parts):
                kind = part.get("type") if isinstance(part, Mapping) else None
                if kind in _OTHERS:
                    raise ValueError(
                        f"message {place} has a part of the type {kind}; only text and pictures are computed"
                    )
                if kind in _IMAGES:
                    pictures.append(_picture(part, place))
                    parts[index] = {"type": "image"}
            messages[place] = {**message, "content": parts}
    return (messages if pictures else prompt), pictures


def _picture(part: Mapping[str, Any], place: int) -> Any:
    key = next((key for key in ("image", "path", "url", "image_url", "base64") if part.get(key) is not None), None)
    if key is None:
        raise ValueError(f"an image part of message {place} has no picture: give it as `image`, `path` or `url`")
    value = part[key].get("url") if isinstance(part[key], Mapping) else part[key]
    return f"data:;base64,{value}" if key == "base64" and not str(value).startswith("data:") else value


def open_picture(picture: Any) -> "Image.Image":
    """A PIL image, a path, a `data:` URL, a file's bytes, a binary file, or uint8 of [height, width, channels]."""
    import numpy as np
    from PIL import Image

    from enginecheck.engine.images import opened

    if isinstance(picture, str) and picture.startswith("data:"):
        try:
            picture = base64.b64decode(picture.partition(",")[2])
        except ValueError as error:
            raise ValueError(f"the picture's data: URL is not base64: {error}") from None
    if isinstance(picture, str) and picture.startswith(("http://", "https://")):
        raise ValueError("a picture is not fetched from the web: give a file, its bytes or a data: URL")
    if isinstance(picture, bytes | bytearray):
        return opened(io.BytesIO(picture))
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8 and picture.shape[2:] in ((), (3,), (4,)):
        return Image.fromarray(picture)
    if not isinstance(picture, str | os.PathLike | Image.Image) and not hasattr(picture, "read"):
        raise ValueError(f"a picture is a path, a PIL image, a file or its bytes, not {type(picture).__name__}")
    return opened(picture)
