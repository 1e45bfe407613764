"""The tokenizer and the chat template, judged by the server's count of each prompt's tokens."""

from collections.abc import Mapping
from typing import NamedTuple

from enginecheck.compare.endpoint import prompts
from enginecheck.compare.endpoint.prompts import Prompt
from enginecheck.compare.endpoint.replies import complete
from enginecheck.compare.endpoint.server import Declined, Server
from enginecheck.refusals.verification import ServerCheck
from enginecheck.refusals.words import counted
from enginecheck.text.codec import Codec

TOKENIZER, TEMPLATE = "endpoint.tokenizer", "endpoint.template"


class _Count(NamedTuple):
    name: str
    ours: int
    theirs: int

    def __str__(self) -> str:
        return f"{self.name}: {self.theirs:,} tokens, not {self.ours:,}"


def why_no_raw_text(server: Server, codec: Codec) -> str | None:
    """Why /completions does not take a text as it is, or None if it does. Raises if neither route answers."""
    text = next(iter(prompts.COUNTED_TEXTS.values()))
    answers: list[int | Declined | None] = []
    for prompt in (text, prompts.conversation(text)):
        try:
            answers.append(complete(server, prompt, 1).prompt_tokens)
        except Declined as declined:
            answers.append(declined)
    raw, chat = answers
    if isinstance(raw, Declined):
        if isinstance(chat, Declined):
            raise server.error(f"completes nothing for {server.shown(server.model)}: {raw}; {chat}.", raw.code)
        return str(raw)
    wrapped = codec.chat_template and raw == chat and not prompts.matching(prompts.encodings(codec, text), raw)
    return "/completions applies the chat template" if wrapped else None  # as Ollama's does


def check_tokenizer(server: Server, codec: Codec, room: int, raw: bool) -> ServerCheck:
    """Without `raw` text, each text goes as a chat message, and an offset that all share is left to the template."""
    texts = dict(prompts.COUNTED_TEXTS)
    if raw and (special := sorted(codec.stop_ids & codec.lexicon.added.keys())):
        texts["a special token"] = f"One{codec.lexicon.added[special[0]]}two"
    asked = {name: text if raw else prompts.conversation(text) for name, text in texts.items()}
    counts, unseen = _counts(server, codec, asked, room)
    offsets = [each.theirs - each.ours for each in counts]
    shared = 0 if raw or not counts else offsets[0]
    if raw and len(counts) > 1 and len(set(offsets)) == 1 and offsets[0]:
        change = f"{'adds' if offsets[0] > 0 else 'lacks'} {counted(abs(offsets[0]), 'token')}"
        return ServerCheck(
            TOKENIZER, "failed", f"the server {change} in every text{', such as BOS' * (offsets[0] ** 2 == 1)}"
        )
    shifted = [each._replace(ours=each.ours + shared) for each in counts]
    if len(counts) == 1 and not raw:
        unseen = unseen or "only one text fits into the context"
    return _judged(TOKENIZER, shifted, unseen, "text")


def check_template(server: Server, codec: Codec, room: int) -> ServerCheck:
    """The conversations that the checkpoint's template rejects are left out."""
    return _judged(TEMPLATE, *_counts(server, codec, prompts.COUNTED_CONVERSATIONS, room), "conversation")


def _counts(server: Server, codec: Codec, asked: Mapping[str, Prompt], room: int) -> tuple[list[_Count], str | None]:
    """The counts, and why one of them is missing."""
    counts, unseen = list[_Count](), None
    for name, prompt in asked.items():
        candidates = prompts.encodings(codec, prompt)
        if not candidates or len(candidates[0]) >= room:
            continue
        try:
            theirs = complete(server, prompt, 1).prompt_tokens
        except Declined as declined:
            unseen = f"for {name}, {declined}"
            continue
        if theirs is None:
            return counts, "the server gives no usage.prompt_tokens"
        counts.append(_Count(name, len(prompts.matching(candidates, theirs) or candidates[0]), theirs))
    return counts, unseen


def _judged(code: str, counts: list[_Count], unseen: str | None, noun: str) -> ServerCheck:
    if wrong := [each for each in counts if each.ours != each.theirs]:
        return ServerCheck(code, "failed", "; ".join(map(str, wrong)))
    if unseen or not counts:
        return ServerCheck(code, "unseen", unseen or f"the checkpoint can encode no {noun} within the context")
    return ServerCheck(code, "passed", f"the same token counts for {counted(len(counts), noun)}")
