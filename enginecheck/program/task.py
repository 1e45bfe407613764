"""What a model is for. Its family and `architectures` choose it; the checks and the engine go by it."""

from typing import Literal, NamedTuple, get_args

Name = Literal["generate", "embed", "classify", "tag", "fill", "answer", "transcribe"]
NAMES: tuple[str, ...] = (*get_args(Name), "encoder-decoder")
"""What a target may list under `tasks`."""


class Task(NamedTuple):
    """What a model does, and with what kind of input. `name` is public, as `Engine.task`."""

    name: Name
    input: Literal["text", "images", "sound"]
    encoder_decoder: bool = False  # the input goes to an encoder, and the main stream attends to what that gives

    @property
    def listed(self) -> set[str]:
        """What a target must list for it."""
        return {self.name, NAMES[-1]} if self.encoder_decoder else {self.name}


GENERATE = Task("generate", "text")
EMBED = Task("embed", "text")  # a vector for each text
CLASSIFY = Task("classify", "text")  # logits, or a reward, for each text or pair of texts
TAG = Task("tag", "text")  # logits for each token
FILL = Task("fill", "text")  # logits over the vocabulary for masked tokens
ANSWER = Task("answer", "text")  # logits for where a span starts and ends
TEXT_TO_TEXT = Task("generate", "text", encoder_decoder=True)
TRANSCRIBE = Task("transcribe", "sound", encoder_decoder=True)
CLASSIFY_DECODED = Task("classify", "text", encoder_decoder=True)
ENCODING = frozenset((EMBED, CLASSIFY, CLASSIFY_DECODED, TAG, FILL, ANSWER))
"""The tasks that are given a whole text at once, and generate nothing."""
EMBED_IMAGES = Task("embed", "images")
CLASSIFY_IMAGES = Task("classify", "images")

TYPES = "types"
"""The input that says which text of a pair each token is from."""
SOURCE = "encoder_output"
"""The input that a decoder's cross-attention reads, and the name of its length."""
FEATURES = "features"
"""The input of an encoder of sound: [frames, mel bins]."""
