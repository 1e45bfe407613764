"""What a model is for. Its family and `architectures` choose it; the checks and the engine go by it."""

from typing import Literal, NamedTuple, get_args

Name = Literal["generate", "embed", "classify", "tag", "fill", "answer"]
NAMES: tuple[Name, ...] = get_args(Name)


class Task(NamedTuple):
    """What a model does, and with what kind of input. `name` is public, as `Engine.task`."""

    name: Name
    input: Literal["text", "images"]


GENERATE = Task("generate", "text")
EMBED = Task("embed", "text")  # a vector for each text
CLASSIFY = Task("classify", "text")  # logits, or a reward, for each text or pair of texts
TAG = Task("tag", "text")  # logits for each token
FILL = Task("fill", "text")  # logits over the vocabulary for masked tokens
ANSWER = Task("answer", "text")  # logits for where a span starts and ends
ENCODING = frozenset((EMBED, CLASSIFY, TAG, FILL, ANSWER))
"""The tasks that take a whole text in one step, and keep no cache."""
EMBED_IMAGES = Task("embed", "images")
CLASSIFY_IMAGES = Task("classify", "images")

TYPES = "types"
"""The input that says which text of a pair each token is from."""
