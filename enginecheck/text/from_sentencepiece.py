"""A SentencePiece tokenizer.model, converted as transformers converts it."""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from enginecheck.text import encoder_classes
from enginecheck.text.classes import sentencepiece_decoder
from enginecheck.text.errors import TextError
from enginecheck.text.gguf_tokens import CONTROL, NORMAL, USER_DEFINED
from enginecheck.text.lexicon import SPACE

# Field numbers in sentencepiece_model.proto, by message.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _BYTE_FALLBACK, _UNKNOWN_ID = 3, 35, 40
_SPECIALS = {"unk_token": (_UNKNOWN_ID, 45, "<unk>"), "bos_token": (41, 46, "<s>"), "eos_token": (42, 47, "</s>")}
_CHARACTER_MAP, _PADS_START, _SQUEEZES_SPACES, _ESCAPES_SPACES = 2, 3, 4, 5
_UNIGRAM = 1
_LONGEST_PIECE = 512


class SentencePieceModel:
    """The parts of the file that decide how text is encoded."""

    def __init__(self, data: bytes) -> None:
        try:
            fields = list(_fields(data))
            pieces = [dict(_fields(value)) for number, value in fields if number == _PIECE]
            self._trainer, self._normalizer = (dict(_fields(dict(fields)[part])) for part in (_TRAINER, _NORMALIZER))
            self._texts: list[str] = [piece[_TEXT].decode() for piece in pieces]
            self._scores = [struct.unpack("<f", piece.get(_SCORE, bytes(4)))[0] for piece in pieces]
        except (LookupError, ValueError, TypeError, AttributeError, struct.error):
            raise TextError("it is not a SentencePiece model") from None
        self._kinds = [piece.get(_KIND, NORMAL) for piece in pieces]
        self._ids = {text: token for token, text in enumerate(self._texts)}
        self.pads_start = bool(self._normalizer.get(_PADS_START, True))
        self.is_unigram = self._trainer.get(_ALGORITHM, _UNIGRAM) == _UNIGRAM
        self.names = {
            name: self._trainer[text].decode() if text in self._trainer else default
            for name, (token, text, default) in _SPECIALS.items()
            if self._trainer.get(token, 0) < 1 << 31  # -1 switches a token off
        }

    def added(self, *kinds: int) -> list[Any]:
        """The pieces of these kinds, as tokens to add."""
        pieces = zip(self._texts, self._kinds, strict=True)
        return [AddedToken(text, normalized=False, special=kind == CONTROL) for text, kind in pieces if kind in kinds]

    def for_class(self) -> Any:
        """The bare vocabulary and merges, for a tokenizer class to set up."""
        ids = self._ids
        merges = sorted(_merge_pairs(ids), key=lambda pair: (ids[pair[0] + pair[1]], len(pair[0])))
        return Tokenizer(models.BPE(ids, merges))

    def for_unigram_class(self, name: str, settings: Mapping[str, Any]) -> Any:
        """The tokenizer of an encoder's class. XLM-RoBERTa numbers the pieces as fairseq does."""
        pieces = list(zip(self._texts, self._scores, strict=True))
        if name == "XLMRobertaTokenizer":
            pieces = [*((text, 0.0) for text in ("<s>", "<pad>", "</s>", "<unk>")), *pieces[3:], ("<mask>", 0.0)]
        settings = {"unk_id": self._trainer.get(_UNKNOWN_ID, 0), **settings}
        if name == "T5Tokenizer":
            count = min(settings.get("extra_ids", 100), 1 << 16)
            pieces += ((f"<extra_id_{number}>", 0.0) for number in reversed(range(count)))
        return encoder_classes.build(name, pieces, settings, character_map=self._normalizer.get(_CHARACTER_MAP))

    def plain(self, renamed: Mapping[int, str], legacy: bool) -> Any:
        """The tokenizer that the file itself describes. `renamed` holds the added tokens of tokenizer_config.json."""
        kept = {text for token, text in enumerate(self._texts) if token not in renamed}
        fallback = bool(self._trainer.get(_BYTE_FALLBACK))
        texts = [
            text if self.is_unigram or renamed.get(token, text) in kept else renamed.get(token, text)
            for token, text in enumerate(self._texts)
        ]
        whole = [text for text, kind in zip(texts, self._kinds, strict=True) if kind == USER_DEFINED]
        model: Any
        if self.is_unigram:
            model = models.Unigram(
                list(zip(texts, self._scores, strict=True)), self._trainer.get(_UNKNOWN_ID, 0), fallback
            )
        else:
            ranks = {text: (-self._scores[n], n) for n, text in enumerate(texts) if self._kinds[n] == NORMAL}
            model = models.BPE(
                {text: token for token, text in enumerate(texts)},
                sorted(_merge_pairs(ranks), key=lambda pair: (ranks[pair[0] + pair[1]], pair)),
                unk_token=self.names.get("unk_token"),
                fuse_unk=True,
                byte_fallback=fallback,
                ignore_merges=bool(whole),
            )
        tokenizer = Tokenizer(model)
        pads_start = self.pads_start
        tokenizer.normalizer = normalizers.Sequence(list(self._normalizers(pads_start and legacy)))
        steps: list[Any] = []
        if pads_start:
            steps.append(pre_tokenizers.Metaspace(SPACE, "always" if legacy else "first", split=False))
        if whole:
            pattern = "|".join(map(re.escape, sorted(whole, key=len, reverse=True)))
            steps.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        tokenizer.decoder = sentencepiece_decoder(pads_start)
        return tokenizer

    def _normalizers(self, always_pads: bool) -> Iterator[Any]:
        if character_map := self._normalizer.get(_CHARACTER_MAP):
            yield normalizers.Precompiled(character_map)
        if self._normalizer.get(_SQUEEZES_SPACES, True):
            yield normalizers.Replace(Regex(r"\A +| +\z"), "")
            yield normalizers.Replace(Regex("  +"), " ")
        if self._normalizer.get(_ESCAPES_SPACES, True):
            yield normalizers.Replace(" ", SPACE)
        if always_pads:  # Metaspace adds no space where there is one already
            yield normalizers.Replace(Regex(rf"\A{SPACE}"), SPACE * 2)


def _merge_pairs(pieces: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """Every way to make a piece of two others."""
    for text in pieces:
        if len(text) > _LONGEST_PIECE:
            raise TextError(f"it has a piece of {len(text)} characters, and the limit is {_LONGEST_PIECE}")
        yield from ((text[:at], text[at:]) for at in range(1, len(text)) if text[:at] in pieces and text[at:] in pieces)


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """The fields of a protocol buffer: a number and its integer or its bytes."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        wire = tag & 7
        if wire == 0:
            value, at = _varint(data, at)
            yield tag >> 3, value
            continue
        size, at = _varint(data, at) if wire == 2 else ({1: 8, 5: 4}[wire], at)
        if at + size > len(data):
            raise ValueError("truncated")
        yield tag >> 3, data[at : at + size]
        at += size


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        value |= (data[at + count] & 0x7F) << 7 * count
        if data[at + count] < 0x80:
            return value, at + count + 1
    raise ValueError("overlong integer")
