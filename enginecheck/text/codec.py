"""Text to token ids and back, for one checkpoint."""

import codecs
import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import RANK_FILES, obstacle, tokenizer_file
from enginecheck.refusals import CheckpointError
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import Lexicon
from enginecheck.text.messages import Messages as Messages
from enginecheck.text.messages import Tools, as_parts, normalised, template_variables, with_decoded_calls
from enginecheck.text.sanitising import Sanitiser

if TYPE_CHECKING:
    from enginecheck.text.template import ChatTemplate

_PIECE = 1 << 14
"""Characters that are cheap to tokenise at once. A tokenizer needs over 100 bytes of memory for each."""
_PROBE = "Is this text shown?"
_CUT = 16
"""More than the tokens that cutting a text in two can add."""


class Codec:
    """A checkpoint's tokenizer, chat template and stop tokens. It keeps no file open, and threads may share it.

    With `as_written`, tokenizer.json keeps its own stages where transformers' class would replace them.
    """

    def __init__(self, checkpoint: Checkpoint, *, as_written: bool = False) -> None:
        try:
            self.lexicon = _read(checkpoint, as_written)
        except (CheckpointError, OSError) as error:
            raise TextError(f"the tokenizer cannot be read: {error}") from error
        self.stop_ids: frozenset[int] = self.lexicon.stop_ids
        self.chat_template: str | None = self.lexicon.template
        # Made on first use. Not cached_property, whose lock in Python 3.11 a forked child can inherit held.
        self._compiled: tuple[ChatTemplate, Sanitiser | None] | None = None
        self._longest = 0
        self._only_parts: dict[ChatTemplate, bool] = {}
        self._for_tools: Codec | None = None

    def encode(self, text: str, *, add_special: bool = True, room: int | None = None) -> list[int]:
        """The ids of a text. With `add_special`, BOS and EOS are around them if the tokenizer adds those.

        A long text that cannot fit into `room` tokens raises TextError before it is tokenised as a whole.
        """
        ids = self._encode(self.lexicon.encode, text, room)
        return [*self.lexicon.prefix, *ids, *self.lexicon.suffix] if add_special else ids

    def encode_start(self, text: str, count: int) -> list[int]:
        """`encode(text)[:count]`, without tokenising the rest of a long text."""
        return self._enough(text, count, add_special=True)[:count]

    def encode_part(self, text: str, count: int) -> list[int]:
        """The ids of a text, or of at least `count` tokens at the end of it that the tokenizer's truncation keeps."""
        return self._enough(text, count, add_special=False, at_end=self.lexicon.cuts_left)

    def _enough(self, text: str, count: int, add_special: bool, at_end: bool = False) -> list[int]:
        size = _PIECE
        while True:
            ids = self.encode(text[-size:] if at_end else text[:size], add_special=add_special)
            if size >= len(text) or len(ids) >= count + _CUT:
                return ids
            size *= 2

    def decode(self, ids: Iterable[int], *, skip_special: bool = False) -> str:
        """The text of some ids. An id beyond the tokenizer's last, a padding row of the model, has none."""
        decoder = Detokenizer(self.lexicon, skip_special=skip_special)
        return "".join(map(decoder.add, ids)) + decoder.finish()

    def decoder(self, after: Iterable[int] = ()) -> "Detokenizer":
        """A decoder for the tokens that follow the ids `after`. It leaves out special tokens."""
        at_start = all(token in self.lexicon.control for token in after)
        return Detokenizer(self.lexicon, skip_special=True, at_start=at_start)

    def render(
        self,
        messages: Messages,
        *,
        add_generation_prompt: bool = True,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> str:
        """A conversation as the chat template writes it."""
        codec = self.for_tools() if tools else self
        return codec._render(*_inputs(messages, tools, template_args), add_generation_prompt)

    def for_tools(self) -> "Codec":
        """The same tokenizer with the template named `tool_use`, if there is one, as transformers picks it."""
        if not self.lexicon.tool_template or self.chat_template != self.lexicon.template:
            return self
        if self._for_tools is None:
            self._for_tools = self.with_template(self.lexicon.tool_template)
        return self._for_tools

    def with_template(self, template: str) -> "Codec":
        """The same tokenizer with another chat template."""
        if template == self.chat_template:
            return self
        other = copy.copy(self)
        other.chat_template, other._compiled, other._only_parts = template, None, {}
        return other

    def prompt_ids(
        self,
        prompt_or_messages: str | Messages,
        *,
        chat: bool | None = None,
        room: int | None = None,
        rewrite: Callable[[str], str] = str,
        tools: Tools | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The ids to generate from, with BOS once if the tokenizer or the template adds it.

        Messages go through the chat template. So does a str, as one user message, if `chat` is true, or is None and
        the checkpoint has a template. `room` is as in `encode`. The text goes through `rewrite` before it is tokenised.
        The template also gets `tools` and `template_args`. Unless `tools` is None, earlier calls may be OpenAI's.
        """
        prompt, lexicon = prompt_or_messages, self.lexicon
        if chat is None:
            chat = not isinstance(prompt, str) or bool(lexicon.template or lexicon.template_fault)
        if chat:
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = (self.for_tools() if tools else self)._chat_ids(messages, room, rewrite, tools, template_args)
        elif tools or template_args:
            raise TextError("tools and template arguments need a prompt that goes through a chat template")
        elif isinstance(prompt, str):
            ids = self.encode(rewrite(prompt), add_special=False, room=room)
        else:
            raise TextError("with chat=False the prompt must be a str")
        if ids[: len(lexicon.prefix)] != lexicon.prefix:
            ids = lexicon.prefix + ids
        return ids if chat else ids + lexicon.suffix

    def _chat_ids(
        self, given: Messages, room: int | None, rewrite: Callable[[str], str], tools: object, arguments: object
    ) -> list[int]:
        if room is not None and isinstance(given, Sized) and len(given) > max(room, _PIECE):
            raise _too_long(f"{len(given):,} messages", room)
        messages, variables = _inputs(given, tools, arguments)
        # A template may leave out an answer's reasoning, so that only the user's text counts before rendering.
        asked = (each.get("content") for each in messages if each["role"] == "user")
        self._require_room(sum(len(text) for text in asked if isinstance(text, str)), room)
        if sanitiser := self._chat()[1]:
            escaped = _inputs(messages, tools, arguments, sanitiser.escape)
            return self._encode(sanitiser.encode, rewrite(self._render(*escaped, True)), room)
        return self._encode(self.lexicon.encode, rewrite(self._render(messages, variables, True)), room)

    def _render(self, messages: list[dict[str, Any]], variables: dict[str, Any], add_generation_prompt: bool) -> str:
        template, _ = self._chat()
        try:
            messages = as_parts(messages) if self._takes_only_parts(template) else messages
            return template.render(messages, add_generation_prompt=add_generation_prompt, variables=variables)
        except TextError as error:
            for place, message in enumerate(messages):
                if "content" not in message:
                    raise TextError(f"message {place} has no 'content', and {error}") from error
            raise

    def _takes_only_parts(self, template: "ChatTemplate") -> bool:
        """Whether it drops a message's text unless that is in a list of parts, as LLaVA's does."""

        def shows(messages: list[dict[str, Any]]) -> bool:
            try:
                return _PROBE in template.render(messages, add_generation_prompt=True)
            except TextError:
                return False

        if "image" in (self.chat_template or "") and template not in self._only_parts:
            plain = [{"role": "user", "content": _PROBE}]
            self._only_parts[template] = not shows(plain) and shows(as_parts(plain))
        return self._only_parts.get(template, False)

    def _encode(self, encode: Callable[[str], list[int]], text: str, room: int | None) -> list[int]:
        if not isinstance(text, str):
            raise TextError(f"text must be a str, not {type(text).__name__}")
        self._require_room(len(text), room)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise TextError(f"the text is not valid Unicode: it has a lone surrogate at {error.start}") from None
        if room is not None and len(text) > _PIECE:
            # One long token in the vocabulary lets megabytes through the first bound, so count in pieces.
            least = 0
            for start in range(0, len(text), _PIECE):
                if (least := least + len(encode(text[start : start + _PIECE])) - _CUT) > room:
                    raise _too_long(f"at least {least:,} tokens", room)
        return encode(text)

    def _require_room(self, characters: int, room: int | None) -> None:
        if room is None or characters <= max(_PIECE, room):
            return
        if not self._longest:  # in bytes, since a normalizer may compose several characters into one
            self._longest = max((len(text.encode(errors="replace")) for text in self.lexicon.tokens()), default=0) or 1
        if (least := characters // self._longest) > room:
            raise _too_long(f"{characters:,} characters, which are at least {least:,} tokens", room)

    def _chat(self) -> "tuple[ChatTemplate, Sanitiser | None]":
        if self._compiled is None:
            lexicon = self.lexicon
            if self.chat_template is None:
                raise TextError(lexicon.template_fault or "the checkpoint has no chat template; give it plain text")
            from enginecheck.text.template import ChatTemplate

            template = ChatTemplate(self.chat_template, lexicon.names)
            setting = lexicon.sanitising
            self._compiled = template, Sanitiser(lexicon, setting, template.literals) if setting else None
        return self._compiled


class Detokenizer:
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


def _inputs(
    given: Messages, tools: object, arguments: object, escape: Callable[[str], str] = str
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A template's messages, and its other variables."""
    messages = normalised(given, escape)
    return messages if tools is None else with_decoded_calls(messages), template_variables(tools, arguments, escape)


def _too_long(size: str, room: int) -> TextError:
    return TextError(f"the prompt has {size}, and the context has room for {room:,} tokens")


def _read(checkpoint: Checkpoint, as_written: bool) -> Lexicon:
    if found := obstacle(checkpoint):
        raise TextError(f"this checkpoint takes token ids only: {found.message}")
    if checkpoint.container == "gguf":
        from enginecheck.text.from_gguf import read_gguf

        return read_gguf(checkpoint.config or {})
    if (source := tokenizer_file(checkpoint.folder)) and source in RANK_FILES:
        from enginecheck.text.from_ranks import read_ranks

        return read_ranks(checkpoint, source)
    from enginecheck.text.from_files import read_files

    return read_files(checkpoint, as_written)
