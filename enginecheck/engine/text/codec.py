"""Text to token ids and back, for one checkpoint."""

import codecs
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from enginecheck.engine.text.errors import TextError
from enginecheck.engine.text.lexicon import Lexicon
from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import obstacle
from enginecheck.refusals import CheckpointError

if TYPE_CHECKING:
    from enginecheck.engine.text.template import ChatTemplate

Messages = Sequence[Mapping[str, Any]]
"""A conversation: {"role": ..., "content": ...} for each message."""


class Codec:
    """A checkpoint's tokenizer, chat template and stop tokens. It keeps no file open, and threads may share it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        try:
            self.lexicon = _read(checkpoint)
        except (CheckpointError, OSError) as error:
            raise TextError(f"the tokenizer cannot be read: {error}") from error
        self.stop_ids: frozenset[int] = self.lexicon.stop_ids
        self.chat_template: str | None = self.lexicon.template

    def encode(self, text: str, *, add_special: bool = True) -> list[int]:
        """The ids of a text. With `add_special`, BOS and EOS are around them if the tokenizer adds those."""
        if not isinstance(text, str):
            raise TextError(f"text must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TextError(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from None
        ids = self.lexicon.encode(text)
        return [*self.lexicon.prefix, *ids, *self.lexicon.suffix] if add_special else ids

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """The text of some ids. An id beyond the tokenizer's last, a padding row of the model, has none."""
        decoder = Decoder(self.lexicon, skip_special=skip_special)
        return "".join(map(decoder.add, ids)) + decoder.finish()

    def decoder(self, after: Iterable[int] = ()) -> "Decoder":
        """A decoder for the tokens that follow the ids `after`. It leaves out special tokens."""
        at_start = all(token in self.lexicon.control for token in after)
        return Decoder(self.lexicon, skip_special=True, at_start=at_start)

    def render(self, messages: Messages, *, add_generation_prompt: bool = True) -> str:
        """A conversation as the chat template writes it."""
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
            raise TextError("a prompt is a str, or a list of one or more messages")
        for place, message in enumerate(messages):
            if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
                raise TextError(f"message {place} is not a mapping with a 'role'")
            if not (isinstance(message.get("content"), str | list) or message.get("tool_calls")):
                raise TextError(f"message {place} has no text as its 'content'")
        return self._template.render(list(messages), add_generation_prompt=add_generation_prompt)

    def prompt_ids(self, prompt_or_messages: str | Messages, *, chat: bool | None = None) -> list[int]:
        """The ids to generate from, with BOS once if the tokenizer or the template adds it.

        Messages go through the chat template. So does a str, as one user message, if `chat` is true, or is None and
        the checkpoint has a template.
        """
        prompt, lexicon = prompt_or_messages, self.lexicon
        if chat is None:
            chat = not isinstance(prompt, str) or bool(lexicon.template or lexicon.template_fault)
        if chat:
            text = self.render([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        elif isinstance(prompt, str):
            text = prompt
        else:
            raise TextError("with chat=False the prompt must be a str")
        ids = self.encode(text, add_special=False)
        if ids[: len(lexicon.prefix)] != lexicon.prefix:
            ids = lexicon.prefix + ids
        return ids if chat else ids + lexicon.suffix

    @cached_property
    def _template(self) -> "ChatTemplate":
        if self.chat_template is None:
            raise TextError(self.lexicon.template_fault or "the checkpoint has no chat template; give it plain text")
        from enginecheck.engine.text.template import ChatTemplate

        return ChatTemplate(self.chat_template, self.lexicon.names)


class Decoder:
    """Turns ids into text one at a time, and holds back the bytes of a character until it is whole."""

    def __init__(self, lexicon: Lexicon, *, skip_special: bool, at_start: bool = True) -> None:
        self._piece = lexicon.piece
        self._skipped = lexicon.control if skip_special else frozenset()
        self._padded = at_start and lexicon.pads_start
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, token: int) -> str:
        """The text that this token completes, which may be none."""
        token = operator.index(token)
        if token < 0:
            raise TextError(f"{token} is not a token id")
        piece = b"" if token in self._skipped else self._piece(token)
        if piece and self._padded:
            piece, self._padded = piece.removeprefix(b" "), False
        return self._utf8.decode(piece)

    def finish(self) -> str:
        """U+FFFD if the tokens ended inside a character."""
        return self._utf8.decode(b"", final=True)


def _read(checkpoint: Checkpoint) -> Lexicon:
    if found := obstacle(checkpoint):
        raise TextError(f"this checkpoint takes token ids only: {found.message}")
    if checkpoint.container == "gguf":
        from enginecheck.engine.text.from_gguf import read_gguf

        return read_gguf(checkpoint.config or {})
    from enginecheck.engine.text.from_files import read_files

    return read_files(checkpoint)
