"""What the server is asked, and the ids that the checkpoint makes of it."""

import random
from collections.abc import Sequence

from enginecheck.compare.endpoint.replies import Conversation
from enginecheck.compare.sample import TEXT
from enginecheck.lowering import Plan
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError

Prompt = str | Conversation


def conversation(*turns: str, system: str | None = None) -> Conversation:
    """The user's and the assistant's turns, alternating."""
    messages = [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(turns)]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


# Each has one thing in which pre-tokenizers differ, so that two differences cannot cancel in a count. None begins or
# ends with a space, which a chat template may trim.
COUNTED_TEXTS = {
    "plain words": "The river rises in spring",
    "digits": "In 1987 it cost 1234567.89, or 20 times 365",
    "digits after spaces": "Rows:\n\n1  2   3\n  4\n\n\n5",
    "contractions": "I'm sure they'LL say it's O'Neil's, DON'T you",
    "spaces and code": "def f(x):\n\n    if x:\r\n\t\treturn  getURL_v2(x)   # done",
    "punctuation": "Wait... what?! (a [b]) -- $3 +/- <=> https://example.org/a?b=c",
    "other scripts": "Größe naïve Привет 你好世界 안녕 مرحبا नमस्ते 🙂",
}

COUNTED_CONVERSATIONS = {
    "one question": conversation("Which way"),
    "a system message": conversation("Which way", system="Be brief"),
    "several turns": conversation("Which way", "North", "How far", "Ten miles", "Thank you"),
}

# Open-ended prompts, where models differ most, and ones whose answers end soon, so that stopping is seen.
CONTINUED_TEXTS = (
    "A river that floods every spring",
    '"That is not quite right," said the clerk, and',
    "import os\n\n\ndef",
    "Thank you for reading, and see you next week.\n\nAll rights",
)
CONTINUED_CONVERSATIONS = (
    conversation("Tell me a story about a clerk and a cat."),
    conversation("Why do rivers flood?", system="Answer in a few lines of verse."),
    conversation("What is the capital of France?"),
    conversation("Say hello.", "Hello!", "Now say goodbye, in one word."),
)

USUAL_LONG = 768  # tokens: enough for a wrong rope theta to show
LONGEST = 12_288


def encodings(codec: Codec, prompt: Prompt) -> list[list[int]]:
    """The ids that a correct server may make of a prompt. There are none if the template rejects it.

    Where the tokenizer adds BOS and the template does not, llama.cpp adds it to a chat, and transformers does not.
    """
    if isinstance(prompt, str):
        return [codec.prompt_ids(prompt, chat=False)]
    if codec.chat_template is None:  # a server for such a model passes a lone message on as it is
        return encodings(codec, prompt[0]["content"]) if len(prompt) == 1 else []
    try:
        ids, rendered = codec.prompt_ids(prompt), codec.encode(codec.render(prompt), add_special=False)
    except TextError:
        return []
    return [ids, rendered] if ids != rendered and ids == codec.lexicon.prefix + rendered else [ids]


def matching(candidates: Sequence[list[int]], count: int | None) -> list[int] | None:
    """The ids of which there are `count`, or the usual ones where the server gives no count."""
    return next((ids for ids in candidates if count in (None, len(ids))), None)


def thresholds(plan: Plan) -> list[int]:
    """The lengths past which the model computes differently: windows, chunks, and the ropes that switch."""
    found: set[int | None] = set()
    for node in plan.graph:
        if mask := node.attrs.get("mask"):
            found |= {mask.window, mask.chunk}
        if node.op == "select":
            found.add(node.attrs["top"] * node.attrs["ratio"])
        if (rope := node.attrs.get("rope")) and rope.scaling in ("dynamic", "longrope"):
            found.add(rope.original)
    return sorted(filter(None, found))


def long_text(codec: Codec, tokens: int) -> str:
    """A text of a little under `tokens` tokens that does not repeat, and whose end refers to its start."""
    pick = random.Random(0).choice
    words = sorted({word for word in TEXT.split() if word.isalpha() and word.islower()})
    opening, closing = TEXT[: TEXT.index(" Farmers")], "\n\nThe first sentence above was about"
    notes = (f"\n{pick(words).title()} {' '.join(pick(words) for _ in range(7))}." for _ in range(tokens // 8))
    text = TEXT + "".join(notes) if tokens > 400 else opening + "".join(notes)
    kept = codec.encode(text, add_special=False)[: max(tokens - len(codec.encode(closing)) - 2, 1)]
    return codec.decode(kept).rstrip() + closing
