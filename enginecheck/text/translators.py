"""The two tokenizers of encoder-decoders that transformers runs in Python: ByT5's bytes, and Marian's two files."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import SideFiles, generation_stops
from enginecheck.text.errors import TextError
from enginecheck.text.from_sentencepiece import SentencePieceModel
from enginecheck.text.lexicon import SPACE, Lexicon

_SPECIALS = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
_LANGUAGE = re.compile(">>.*?<<", re.DOTALL)
_MOST_SENTINELS = 1 << 16


def read_byt5(checkpoint: Checkpoint, files: SideFiles, settings: Mapping[str, Any]) -> Lexicon:
    """Three special tokens, a token for each byte, and the sentinels."""
    names, listed = _names(settings), _listed(settings)
    count = min(settings.get("extra_ids", 125), _MOST_SENTINELS)
    added = {259 + number: f"<extra_id_{number}>" for number in range(count)} | dict(enumerate(names.values())) | listed
    spaced = {names[role] for role in names if not listed and isinstance(settings.get(role, ""), str)}
    return _lexicon(
        checkpoint,
        files,
        settings,
        lambda text: [byte + 3 for byte in text.encode()],
        lambda token: bytes([token - 3]) if 3 <= token < 259 else added.get(token, "").encode(),
        {chr(byte): byte + 3 for byte in range(256)},
        added,
        spaced,
        ends_once=True,
    )


def read_marian(checkpoint: Checkpoint, files: SideFiles, settings: Mapping[str, Any]) -> Lexicon:
    """source.spm cuts a text into pieces, and vocab.json numbers them. A text may start with a language, as >>fr<<."""
    splitter = SentencePieceModel(checkpoint.folder.read("source.spm") or b"").plain({}, legacy=True)
    ids = written = json.loads(checkpoint.folder.read("vocab.json") or b"{}")
    if settings.get("separate_vocabs"):
        written = json.loads(checkpoint.folder.read("target_vocab.json") or b"")
    names, texts = _names(settings), {token: text for text, token in written.items()}
    if lacking := [text for text in names.values() if text not in ids]:
        raise TextError(f"vocab.json lacks {lacking[0]}")

    def encode(text: str) -> list[int]:
        language = [found[0]] if (found := _LANGUAGE.match(text)) else []
        pieces = splitter.encode(text[len("".join(language)) :], add_special_tokens=False).tokens
        return [ids.get(piece, ids[names["unk_token"]]) for piece in (*language, *pieces)]

    def piece(token: int) -> bytes:
        return str(texts.get(token, "")).replace(SPACE, " ").encode()

    added = {ids[text]: text for text in names.values()} | _listed(settings)
    return _lexicon(checkpoint, files, settings, encode, piece, ids, added, set(), pads_start=True)


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)


def _names(settings: Mapping[str, Any]) -> dict[str, str]:
    return {role: _text(settings.get(role) or default) for role, default in _SPECIALS.items()}


def _listed(settings: Mapping[str, Any]) -> dict[int, str]:
    return {int(token): _text(entry) for token, entry in settings.get("added_tokens_decoder", {}).items()}


def _lexicon(
    checkpoint: Checkpoint,
    files: SideFiles,
    settings: Mapping[str, Any],
    encode_plain: Callable[[str], list[int]],
    piece: Callable[[int], bytes],
    vocabulary: Mapping[str, int],
    added: Mapping[int, str],
    spaced: set[str],
    pads_start: bool = False,
    ends_once: bool = False,
) -> Lexicon:
    """`spaced` are the added tokens that take in the spaces around them, beside those that the settings flag.

    If it `ends_once`, a text's own last EOS is the one that the tokenizer adds.
    """
    entries = {_text(entry): entry for entry in settings.get("added_tokens_decoder", {}).values()}
    ids, names = {text: token for token, text in added.items()}, _names(settings)

    def pattern(text: str) -> str:
        left, right = (
            r"\s*" * bool(text in spaced or entries.get(text, {}).get(side)) for side in ("lstrip", "rstrip")
        )
        return left + re.escape(text) + right

    finder = re.compile(f"({'|'.join(map(pattern, sorted(ids, key=len, reverse=True)))})")

    def encode(text: str) -> list[int]:
        parts = enumerate(finder.split(text))
        found = [
            token
            for at, part in parts
            for token in ([ids[part if part in ids else part.strip()]] if at % 2 else encode_plain(part))
        ]
        return found[:-1] if ends_once and found[-1:] == [eos] else found

    eos = ids[names["eos_token"]]
    return Lexicon(
        encode=encode,
        piece=piece,
        size=max(*vocabulary.values(), *added) + 1,
        added=added,
        control=frozenset(token for token, text in added.items() if entries.get(text, {}).get("special", True)),
        prefix=[],
        suffix=[eos],
        pads_start=pads_start,
        stop_ids=frozenset({eos, *generation_stops(checkpoint, files)}),
        names=names,
        template=None,
        damaged=files.damaged,
        tokens=lambda: {**vocabulary, **ids},
    )
