"""What a Codec needs of a tokenizer, whichever container it came from."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

SPACE = "▁"
"""How SentencePiece writes a space."""

CHANNEL_MARKS = ("<|channel|>", "<|message|>", "<|start|>", "<|constrain|>")
"""Control tokens that stay in generated text, because gpt-oss's reasoning and answer would run together without."""

MARKER = re.compile(r"<[^<>\s]{1,60}>|\[/?[A-Za-z][\w-]{1,60}\]")
"""How special tokens are spelled: <|end|>, <start_of_turn>, [/INST]."""

_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = sorted(set(range(0x100)) - set(_VISIBLE))
_LETTER_OF_BYTE = {byte: chr(byte) for byte in _VISIBLE} | {byte: chr(0x100 + n) for n, byte in enumerate(_INVISIBLE)}
_BYTE_OF_LETTER = {letter: byte for byte, letter in _LETTER_OF_BYTE.items()}

Spans = Sequence[tuple[int, int]]
"""Where each token starts and ends in its text."""

Layout = Sequence[tuple[int, int]]
"""The ids of an input, each with its token type. -1 stands for the first text's ids, and -2 for the second's."""


@dataclass(frozen=True)
class Sanitising:
    """What `sanitize_control_tokens` needs of a tokenizer."""

    encode_as_text: Callable[[str], list[int]]  # without looking for added tokens
    special: frozenset[str]
    listed: frozenset[str] | None  # `chat_control_tokens`


@dataclass(frozen=True)
class Lexicon:
    """A tokenizer, and what its checkpoint says of special tokens."""

    encode: Callable[[str], list[int]]  # without `prefix` and `suffix`
    piece: Callable[[int], bytes]  # a token's bytes in the middle of a text; empty for an id that is no token
    size: int  # one more than the highest id, unless the ids have gaps
    added: Mapping[int, str]  # tokens that are found in text before it is cut into words
    control: frozenset[int]  # those of them that generated text leaves out
    prefix: list[int]
    suffix: list[int]
    pads_start: bool  # whether encoding puts a space before the text, which decoding takes off
    stop_ids: frozenset[int]
    names: Mapping[str, str]  # `bos_token` and the like, for the chat template
    template: str | None
    template_fault: str | None = None  # why there is no template, where the checkpoint meant to have one
    damaged: Mapping[str, str] = field(default_factory=dict)  # files that were passed over, and why
    tokens: Callable[[], Mapping[str, int]] = dict  # every token as the vocabulary spells it; slow to make
    dropout: float = 0.0  # the chance that BPE skips a merge
    sanitising: Sanitising | None = None
    layouts: Sequence[Layout] = ()  # for one text and for a pair, where they are more than `prefix` and `suffix` tell
    locate: Callable[[str], Spans] | None = None
    max_length: int | None = None  # the tokens to which its truncation cuts a text
    cuts_left: bool = False  # truncation keeps the end of a text
    tool_template: str | None = None  # the template named `tool_use`

    def layout(self, texts: int) -> Layout:
        """How one text, or two, become an input."""
        if self.layouts:
            return self.layouts[texts - 1]
        return [(token, 0) for text in range(texts) for token in (*self.prefix, -text - 1, *self.suffix)]


def to_letters(text: str) -> str:
    """Text as byte-level BPE spells it: a printable letter for each byte."""
    return spelled(text.encode())


def spelled(data: bytes) -> str:
    """The same for bytes, which need not be whole characters."""
    return data.decode("latin-1").translate(_LETTER_OF_BYTE)


def from_letters(token: str) -> bytes:
    """The bytes of a byte-level token. A token with a letter outside that alphabet stands for itself."""
    try:
        return bytes(_BYTE_OF_LETTER[letter] for letter in token)
    except KeyError:
        return token.encode(errors="replace")


def single_byte(token: str) -> bytes | None:
    """The byte that a token such as <0x0A> stands for."""
    match = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(match[1]) if match else None
