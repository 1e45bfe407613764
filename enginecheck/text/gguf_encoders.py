"""The two tokenizers that encoders have in GGUF: WordPiece, as `bert`, and Unigram, as `t5`."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

from enginecheck.loader.vocabulary import MODEL_KEY
from enginecheck.text.errors import TextError
from enginecheck.text.gguf_tokens import NORMAL, USER_DEFINED, Tokens, array, setting
from enginecheck.text.lexicon import SPACE

_START = "tokenizer.ggml."
_LONGEST_WORD = 1000  # llama.cpp has no limit, and the time grows with the cube of a word's length


class EncoderModel:
    """Encodes the text between two added tokens."""

    raw = True

    def __init__(self, metadata: Mapping[str, Any], tokens: Tokens) -> None:
        if "unknown" not in tokens.roles:
            raise TextError(f"{_START}unknown_token_id names no token")
        words = metadata[MODEL_KEY] == "bert"
        self.add_bos = words or setting(metadata, f"{_START}add_bos_token", False)
        self.pads_start = words or setting(metadata, f"{_START}add_space_prefix", False)
        self._tokenizer = _word_piece(metadata, tokens) if words else _unigram(metadata, tokens, self.pads_start)

    def encode(self, text: str, first: bool) -> list[int]:
        return list(self._tokenizer.encode(text).ids)


def _word_piece(metadata: Mapping[str, Any], tokens: Tokens) -> Any:
    """The converter marks the start of a word, where WordPiece marks the rest."""
    ids = {text[1:] if text.startswith(SPACE) else f"##{text}": token for text, token in tokens.ids.items()}
    model = models.WordPiece(ids | {"": tokens.roles["unknown"]}, unk_token="", max_input_chars_per_word=_LONGEST_WORD)
    lower = setting(metadata, f"{_START}normalizer.lowercase", True)
    unaccented = setting(metadata, f"{_START}normalizer.strip_accents", lower)
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.BertNormalizer(True, True, unaccented, lower)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def _unigram(metadata: Mapping[str, Any], tokens: Tokens, pads_start: bool) -> Any:
    scores = array(metadata, f"{_START}scores", float, len(tokens.texts)) or [0.0] * len(tokens.texts)
    # No text gives a control token here: a space cannot be part of a piece, and so hides it.
    pieces = [
        (text if kind in (NORMAL, USER_DEFINED) else f" {text}", float(score) if kind == NORMAL else 0.0)
        for text, kind, score in zip(tokens.texts, tokens.kinds, scores, strict=False)
    ]
    steps: list[Any] = [normalizers.NFC()] if setting(metadata, f"{_START}normalizer.nfc", False) else []
    if character_map := array(metadata, f"{_START}precompiled_charsmap", int):
        try:
            steps.append(normalizers.Precompiled(bytes(byte & 0xFF for byte in character_map)))
        except Exception as error:  # `tokenizers` has no class of its own
            raise TextError(f"{_START}precompiled_charsmap cannot be used: {error}") from None
    if setting(metadata, f"{_START}remove_extra_whitespaces", False):
        steps += [normalizers.Replace(Regex(" +"), " "), normalizers.Replace(Regex(r"\A | \z"), "")]
        steps.append(normalizers.Prepend(" "))
    elif pads_start:
        steps.append(normalizers.Prepend(" "))
    tokenizer = Tokenizer(models.Unigram(pieces, tokens.roles["unknown"], False))
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    return tokenizer
