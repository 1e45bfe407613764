"""Tokenizers that are a ranked list of byte strings: Mistral's tekken.json, and Kimi's tiktoken.model."""

import re
from base64 import b64decode
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from tokenizers import Regex, pre_tokenizers

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.jsontext import parse_object
from enginecheck.loader.vocabulary import (
    SETTINGS,
    TEKKEN,
    SideFiles,
    chat_template,
    generation_stops,
    tokenizer_settings,
    tool_template,
)
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import Lexicon, spelled
from enginecheck.text.merging import merge

_MOST_SPECIAL = 1 << 16
_LONGEST_CACHED = 64
# The special tokens of a tekken.json that lists none, as those up to v7 may.
_EARLY_SPECIAL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]"
    " [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)
_UPPER, _LOWER = (rf"[\p{{Lm}}\p{{Lo}}\p{{M}}{own}&&[^\p{{Han}}]]" for own in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_KIMI = "|".join(
    (
        r"\p{Han}+",
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for word in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    )
)


class _Ranked(NamedTuple):
    tokens: list[bytes]  # by rank
    first: int  # the id of rank 0
    pattern: str
    special: dict[int, str]
    names: dict[str, str]
    adds_bos: bool
    shown: frozenset[int] = frozenset()  # special tokens that generated text keeps


def read_ranks(checkpoint: Checkpoint, source: str) -> Lexicon:
    """Text is encoded as tiktoken does it, with every special token allowed."""
    files = SideFiles(checkpoint.folder)
    settings, text = tokenizer_settings(files), files.text(source) or ""
    if files.damaged:
        raise TextError(next(iter(files.damaged.values())))
    try:
        if text.startswith("version https://git-lfs"):
            raise ValueError("it is a Git LFS pointer; run `git lfs pull`")
        found = _tekken(parse_object(text)) if source == TEKKEN else _tiktoken(text, settings)
        ranks = {token.decode("latin-1"): rank for rank, token in enumerate(found.tokens)}
        ids = {token: place for place, token in found.special.items()}
        if len(ranks) < len(found.tokens) or len(ids) < len(found.special):
            raise ValueError("it has a token twice")
        if not all(chr(byte) in ranks for byte in range(256)):
            raise ValueError("it lacks a token for one of the 256 bytes")
        if not all(isinstance(token, str) and token for token in ids):
            raise ValueError("a special token is empty, or is no string")
        prefix = [ids[found.names["bos_token"]]] if found.adds_bos else []
        splitter = pre_tokenizers.Split(Regex(found.pattern), "removed", invert=True)
    except Exception as error:  # `tokenizers` reports a bad pattern as a bare Exception
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise TextError(f"{source} cannot be used: {why:.300}") from error
    marks = re.compile(f"({'|'.join(map(re.escape, sorted(ids, key=len, reverse=True))) or '(?!)'})")

    def word_ids(word: str) -> list[int]:
        word = word.encode().decode("latin-1")
        parts = [word] if word in ranks else merge(word, lambda left, right: ranks.get(left + right))
        return [found.first + ranks[part] for part in parts]

    cached = lru_cache(1 << 14)(word_ids)

    def encode(text: str) -> list[int]:
        encoded: list[int] = []
        for place, run in enumerate(marks.split(text)):
            if place % 2:
                encoded.append(ids[run])
                continue
            for word, _ in splitter.pre_tokenize_str(run):
                encoded += cached(word) if len(word) <= _LONGEST_CACHED else word_ids(word)
        return encoded

    def piece(token: int) -> bytes:
        rank = token - found.first
        return found.tokens[rank] if 0 <= rank < len(found.tokens) else found.special.get(token, "").encode()

    template, fault = chat_template(files, settings)
    eos = found.names.get("eos_token", "")
    return Lexicon(
        encode=encode,
        piece=piece,
        size=len(found.tokens) + len(found.special),
        added=found.special,
        control=frozenset(found.special) - found.shown,
        prefix=prefix,
        suffix=[],
        pads_start=False,
        stop_ids=frozenset((*generation_stops(checkpoint, files), *([ids[eos]] if eos in ids else []))),
        names=found.names,
        template=template,
        template_fault=fault,
        tool_template=tool_template(checkpoint, settings),
        damaged=files.damaged,
        tokens=lambda: {spelled(token): found.first + rank for rank, token in enumerate(found.tokens)} | ids,
    )


def _tekken(document: Mapping[str, Any]) -> _Ranked:
    """The special tokens come first, and the list of the others is cut to fit the vocabulary."""
    config = document["config"]
    first, size, pattern = config["default_num_special_tokens"], config["default_vocab_size"], config["pattern"]
    if not (0 < first <= _MOST_SPECIAL and 0 < size - first <= len(document["vocab"])):
        raise ValueError("default_vocab_size and default_num_special_tokens do not fit its vocab")
    if re.search(r"\}\+|\$|(?<!\[)\^", pattern):
        raise ValueError("its pattern has an anchor or a possessive count, which are not supported")
    if (listed := document.get("special_tokens")) is None and config["version"] not in ("v1", "v2", "v3", "v7"):
        raise KeyError("special_tokens")
    vocabulary = document["vocab"][: size - first]
    if any(entry["rank"] != rank for entries in (vocabulary, listed or ()) for rank, entry in enumerate(entries)):
        raise ValueError("its ranks do not count up from 0")
    named = _EARLY_SPECIAL.split() if listed is None else [entry["token_str"] for entry in listed]
    if len(named) > first:
        raise ValueError("it has more special tokens than default_num_special_tokens")
    special = dict(enumerate([*named, *(f"<SPECIAL_{token}>" for token in range(len(named), first))]))
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    tokens = [b64decode(entry["token_bytes"], validate=True) for entry in vocabulary]
    return _Ranked(tokens, first, pattern, special, roles, adds_bos=True)


def _tiktoken(text: str, settings: Mapping[str, Any]) -> _Ranked:
    """The file holds only ranks. The rest is in the code of the tokenizer's class, so that must be a known one."""
    code = str(settings.get("auto_map"))
    if settings.get("tokenizer_class") != "TikTokenTokenizer" or "tokenization_kimi." not in code:
        raise ValueError(f"it does not say how text is cut into words, and {SETTINGS} does not name Kimi's class")
    lines = [line.split() for line in text.splitlines() if line.strip()]
    if any(len(line) != 2 or line[1] != str(rank) for rank, line in enumerate(lines)):
        raise ValueError("its lines are not a token in base64 and a rank that counts up from 0")
    listed = {int(token): entry for token, entry in settings["added_tokens_decoder"].items()}
    end = max([len(lines) + 256, *(token + 1 for token in listed)])
    if min(listed, default=end) < len(lines) or end > len(lines) + 258:
        raise ValueError(f"{SETTINGS} lists a token outside the ids that follow its ranks")
    special = {token: f"<|reserved_token_{token}|>" for token in range(len(lines), end)}
    special |= {token: entry["content"] for token, entry in listed.items()}
    named = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)}
    names = {key: value if isinstance(value, str) else value["content"] for key, value in named.items()}
    shown = frozenset(token for token, entry in listed.items() if not entry.get("special"))
    return _Ranked([b64decode(token, validate=True) for token, _ in lines], 0, _KIMI, special, names, False, shown)
