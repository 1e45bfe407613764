"""The two tokenizers that encoders have in GGUF, as llama.cpp has them: WordPiece, as `bert`, and Unigram, as `t5`."""

import functools
import re
import string
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from tokenizers import Tokenizer, models

from enginecheck.loader.vocabulary import MODEL_KEY
from enginecheck.text.character_map import CharacterMap
from enginecheck.text.errors import TextError
from enginecheck.text.gguf_tokens import NORMAL, USER_DEFINED, Tokens, array, setting
from enginecheck.text.lexicon import SPACE

_START = "tokenizer.ggml."
_CHINESE = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf"
    "\U0002f800-\U0002fa1f]"
)

Encode = Callable[[str], list[int]]


class EncoderModel:
    """Encodes the text between two added tokens."""

    raw = True

    def __init__(self, metadata: Mapping[str, Any], tokens: Tokens) -> None:
        if "unknown" not in tokens.roles:
            raise TextError(f"{_START}unknown_token_id names no token")
        words = metadata[MODEL_KEY] == "bert"
        self.add_bos = words or setting(metadata, f"{_START}add_bos_token", False)
        self.pads_start = words or setting(metadata, f"{_START}add_space_prefix", False)
        self._encode = _word_piece(metadata, tokens) if words else _unigram(metadata, tokens, self.pads_start)

    def encode(self, text: str, first: bool) -> list[int]:
        return self._encode(text)


def _word_piece(metadata: Mapping[str, Any], tokens: Tokens) -> Encode:
    """The converter marks the start of a word, where WordPiece marks the rest."""
    lower = setting(metadata, f"{_START}normalizer.lowercase", True)
    unaccented = setting(metadata, f"{_START}normalizer.strip_accents", lower)
    longest = max(map(len, tokens.ids), default=0)

    @functools.lru_cache(4096)
    def normal(character: str) -> str:
        if unaccented:  # unlike transformers, this also drops vowel signs, and all but the start of a Korean syllable
            character = unicodedata.normalize("NFD", character)[0]
        category = unicodedata.category(character)
        if category[0] == "Z" or character in "\t\n\v\f\r\x85":
            return " "
        if (category[0] == "C" and category != "Cn") or character == "\ufffd" or (unaccented and category[0] == "M"):
            return ""
        alone = category[0] == "P" or character in string.punctuation or _CHINESE.match(character)
        character = character.lower()[0] if lower else character
        return f" {character} " if alone else character

    def pieces(word: str) -> list[int]:
        ids, start = [], 0
        while start < len(word):
            ends = range(min(len(word), start + longest), start, -1)
            if not (end := next((end for end in ends if word[start:end] in tokens.ids), 0)):
                return [tokens.roles["unknown"]]
            ids.append(tokens.ids[word[start:end]])
            start = end
        return ids

    return lambda text: [token for word in "".join(map(normal, text)).split() for token in pieces(SPACE + word)]


def _unigram(metadata: Mapping[str, Any], tokens: Tokens, pads_start: bool) -> Encode:
    scores = array(metadata, f"{_START}scores", float, len(tokens.texts)) or [0.0] * len(tokens.texts)
    # No text gives a control token here: a space cannot be part of a piece, and so hides it.
    pieces = [
        (text if kind in (NORMAL, USER_DEFINED) else f" {text}", float(score) if kind == NORMAL else 0.0)
        for text, kind, score in zip(tokens.texts, tokens.kinds, scores, strict=False)
    ]
    tokenizer = Tokenizer(models.Unigram(pieces, tokens.roles["unknown"], False))
    composed = setting(metadata, f"{_START}normalizer.nfc", False)
    merged = setting(metadata, f"{_START}remove_extra_whitespaces", False)
    stored = array(metadata, f"{_START}precompiled_charsmap", int)
    mapped = CharacterMap(bytes(byte & 0xFF for byte in stored)) if stored else str

    def encode(text: str) -> list[int]:
        text = mapped(unicodedata.normalize("NFC", text) if composed else text)
        if merged:
            text = "".join(f" {word}" for word in text.split(" ") if word)
        elif pads_start and text.strip(" "):
            text = f" {text}"
        return list(tokenizer.encode(text.replace(" ", SPACE)).ids)

    return encode
