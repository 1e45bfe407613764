"""What a model is for. Its family and `architectures` choose it; the checks and the engine go by it."""

from typing import Literal, NamedTuple


class Task(NamedTuple):
    """What a model does, and with what kind of input. `name` is public, as `Engine.task`."""

    name: Literal["generate", "embed", "classify"]
    input: Literal["text", "images"]


GENERATE = Task("generate", "text")
EMBED_IMAGES = Task("embed", "images")
CLASSIFY_IMAGES = Task("classify", "images")
