"""The tokenizer that transformers' AutoTokenizer builds from the files beside a safetensors checkpoint."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import (
    MARIAN,
    NAMED,
    SETTINGS,
    SideFiles,
    chat_template,
    declared_stops,
    generation_stops,
    tokenizer_file,
    tokenizer_settings,
    tool_template,
)
from enginecheck.text import encoder_classes
from enginecheck.text.classes import DEFAULT_TOKENS, PLAIN, SENTENCEPIECE_CLASSES, pick_class, set_up
from enginecheck.text.errors import TextError
from enginecheck.text.from_sentencepiece import SentencePieceModel
from enginecheck.text.gguf_tokens import CONTROL, USER_DEFINED
from enginecheck.text.growth import require_bounded
from enginecheck.text.lexicon import CHANNEL_MARKS, SPACE, Layout, Lexicon, Sanitising, Spans, from_letters, single_byte

_LAST_ID = 0xFFFFFFFF
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_files(checkpoint: Checkpoint, as_written: bool = False) -> Lexicon:
    """The tokenizer of a checkpoint for which `obstacle` found nothing."""
    files = SideFiles(checkpoint.folder)
    source = tokenizer_file(checkpoint.folder) or "tokenizer.json"
    settings = tokenizer_settings(files)
    if files.damaged:  # these decide how text is encoded, so going on without them would be a guess
        raise TextError(next(iter(files.damaged.values())))
    if source in (MARIAN[0], SETTINGS):
        from enginecheck.text.translators import read_byt5, read_marian

        with _as_text_error(source):
            return (read_byt5 if source == SETTINGS else read_marian)(checkpoint, files, settings)
    with _as_text_error(SETTINGS):
        listed = _listed_tokens(settings, files)
    with _as_text_error(source):
        tokenizer, name, defaults, own = _open(checkpoint, source, settings, listed)
        in_file = tokenizer.get_added_tokens_decoder()
    with _as_text_error(SETTINGS):
        named = {key: value for key, value in (defaults | settings).items() if _names_a_token(key, value)}
        named |= {key: value for key, value in settings[NAMED].items() if value}
        names = {key: _token(value).content for key, value in named.items()}
        if name not in (PLAIN, *encoder_classes.TOKENS) and not (as_written and source == "tokenizer.json"):
            set_up(tokenizer, name, settings, names.get("unk_token"))
        # A class's default that the vocabulary lacks is not the checkpoint's choice of a stop token.
        eos = names.get("eos_token")
        stops_at_eos = eos is not None and ("eos_token" in settings or tokenizer.token_to_id(eos) is not None)
        # tokenizer.json's own entries win over the older lists beside it.
        listed = in_file | listed if "added_tokens_decoder" in settings else listed | in_file
        _add_tokens(tokenizer, [listed[token] for token in sorted(listed)], named, settings, own)
        if name in encoder_classes.TOKENS and tokenizer.post_processor is None:
            tokenizer.post_processor = encoder_classes.post_processor(tokenizer, name, settings, names)
        if checkpoint.pipeline and checkpoint.pipeline.of("Transformer").get("do_lower_case"):
            stages = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([stage for stage in stages if stage is not None])
        sanitising = _sanitising(tokenizer, source, settings)
    added = tokenizer.get_added_tokens_decoder()
    # generation_config.json overrides config.json. A special token that only the latter names is still no text to show.
    stops = {*generation_stops(checkpoint, files), *([tokenizer.token_to_id(eos)] if stops_at_eos else [])}
    stops |= {token for token in declared_stops(checkpoint, files) if token in added and added[token].special}
    with _as_text_error(source):
        prefix, suffix = _prefix_and_suffix(tokenizer, source, name, settings, names)
        piece, pads_start = _pieces(tokenizer)
        layouts = _layouts(tokenizer, encoder_classes.gives_types(name, settings), prefix, suffix)

    def encode(text: str) -> list[int]:
        with _as_text_error(source):
            return list(tokenizer.encode(text, add_special_tokens=False).ids)

    def locate(text: str) -> Spans:
        with _as_text_error(source):
            return list(tokenizer.encode(text, add_special_tokens=False).offsets)

    longest = settings.get("model_max_length", settings.get("max_len"))
    template, fault = chat_template(files, settings)
    return Lexicon(
        encode=encode,
        piece=piece,
        size=max([tokenizer.get_vocab_size(with_added_tokens=False), *(token + 1 for token in added)]),
        added={token: each.content for token, each in added.items()},
        control=frozenset(token for token, each in added.items() if each.special and each.content not in CHANNEL_MARKS),
        prefix=prefix,
        suffix=suffix,
        pads_start=pads_start,
        stop_ids=frozenset(stops - {None}),
        names=names,
        template=template,
        template_fault=fault,
        tool_template=tool_template(checkpoint, settings),
        damaged=files.damaged,
        tokens=tokenizer.get_vocab,
        dropout=getattr(tokenizer.model, "dropout", None) or 0.0,
        sanitising=sanitising,
        layouts=layouts,
        locate=locate,
        max_length=int(longest) if isinstance(longest, int | float) and 0 < longest < _LAST_ID else None,
        cuts_left=settings.get("truncation_side") == "left",
    )


@contextmanager
def _as_text_error(name: str) -> Iterator[None]:
    """`tokenizers` reports bad data as a bare Exception, or as a Rust panic, which is not even that."""
    try:
        yield
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise TextError(f"{name} cannot be used: {error!s:.300}") from error


def _open(
    checkpoint: Checkpoint, source: str, settings: Mapping[str, Any], listed: dict[int, Any]
) -> tuple[Any, str, dict[str, Any], list[Any]]:
    """The bare tokenizer, its class, its default special tokens, and the further tokens that its file asks for."""
    data = checkpoint.folder.read(source) or b""
    if data.startswith(b"version https://git-lfs"):
        raise TextError("it is a Git LFS pointer; run `git lfs pull`")
    name = pick_class(checkpoint.config or {}, settings, source == "vocab.json" or b'"ByteLevel"' in data)
    if name in encoder_classes.TOKENS:
        return _for_encoder(checkpoint, source, data, name, settings), name, DEFAULT_TOKENS[name], []
    if source == "vocab.txt":
        raise TextError(f"{SETTINGS} names no known tokenizer_class to say how text is cut into words")
    if source == "tokenizer.json":
        require_bounded(data)
        tokenizer = Tokenizer.from_buffer(data.removeprefix(b"\xef\xbb\xbf"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        name = name if isinstance(tokenizer.model, models.BPE) else PLAIN
    elif source == "vocab.json":
        if name == PLAIN or name in SENTENCEPIECE_CLASSES:
            raise TextError(f"{SETTINGS} names no known tokenizer_class to say how text is cut into words")
        tokenizer = Tokenizer(models.BPE(json.loads(data), _merges(checkpoint)))
    else:
        model = SentencePieceModel(data)
        if name in SENTENCEPIECE_CLASSES:
            return model.for_class(), name, DEFAULT_TOKENS[name], model.added(CONTROL, USER_DEFINED)
        renamed = {token: each.content for token, each in listed.items()}
        tokenizer = model.plain(renamed, bool(settings.get("legacy", True)))
        if model.pads_start:  # the normalizer's space before a text must not become part of an added token
            listed |= {token: _token(each.__getstate__(), normalized=False) for token, each in listed.items()}
        return tokenizer, PLAIN, model.names, model.added(CONTROL)
    return tokenizer, name, DEFAULT_TOKENS.get(name, {}), []


def _merges(checkpoint: Checkpoint) -> list[Any]:
    lines = (checkpoint.folder.read("merges.txt") or b"").decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    return [tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")]


def _for_encoder(checkpoint: Checkpoint, source: str, data: bytes, name: str, settings: Mapping[str, Any]) -> Any:
    if source == "vocab.txt":
        return encoder_classes.from_lines(name, data, settings)
    if source == "vocab.json":
        return encoder_classes.build(name, json.loads(data), settings, _merges(checkpoint))
    if source != "tokenizer.json":
        return SentencePieceModel(data).for_unigram_class(name, settings)
    tokenizer, added = encoder_classes.from_json(name, data, settings)
    tokenizer.add_tokens([_token(each) for each in sorted(added, key=lambda each: each["id"])])
    return tokenizer


def _names_a_token(key: str, value: object) -> bool:
    return key.endswith("_token") and isinstance(value, str | dict) and bool(value)


def _token(value: Any, **flags: bool) -> Any:
    if isinstance(value, str):
        return AddedToken(value, **flags)
    return AddedToken(value["content"], **{flag: value[flag] for flag in _FLAGS if flag in value} | flags)


def _listed_tokens(settings: Mapping[str, Any], files: SideFiles) -> dict[int, Any]:
    """The added tokens that the files beside the tokenizer list by id."""
    if "added_tokens_decoder" in settings:
        return {int(token): _token(value) for token, value in settings["added_tokens_decoder"].items()}
    special = {_token(settings[role]).content for role in _ROLES if settings.get(role)}
    special |= {each.content for each in _extra_tokens(settings)}
    return {
        int(token): AddedToken(text, normalized=text not in special, special=text in special)
        for text, token in files.table("added_tokens.json").items()
    }


def _extra_tokens(settings: Mapping[str, Any]) -> list[Any]:
    return [_token(value, special=True) for value in settings["extra_special_tokens"]]


def _sanitising(tokenizer: Any, source: str, settings: Mapping[str, Any]) -> Sanitising | None:
    if not settings.get("sanitize_control_tokens"):
        return None

    def encode_as_text(text: str) -> list[int]:
        with _as_text_error(source):
            text = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer is not None else text
            splitter = tokenizer.pre_tokenizer
            words = [(text, None)] if splitter is None else splitter.pre_tokenize_str(text)
            return [token.id for word, _ in words for token in tokenizer.model.tokenize(word)]

    listed = settings.get("chat_control_tokens")
    if not isinstance(listed, list | None):
        raise TextError("chat_control_tokens is not a list")
    special = frozenset(each.content for each in tokenizer.get_added_tokens_decoder().values() if each.special)
    return Sanitising(encode_as_text, special, None if listed is None else frozenset(listed))


def _add_tokens(
    tokenizer: Any, listed: list[Any], named: Mapping[str, Any], settings: Mapping[str, Any], own: list[Any]
) -> None:
    order = [*(role for role in _ROLES if role in named), *(key for key in named if key not in _ROLES)]
    specials = [_token(named[key], special=True) for key in order]
    tokens = {each.content: each for each in listed}
    for each in (*specials, *own, *_extra_tokens(settings)):
        tokens.setdefault(each.content, each)
    for each in specials:
        tokens[each.content].special = True
    tokenizer.add_tokens(list(tokens.values()))
    tokenizer.encode_special_tokens = bool(settings.get("split_special_tokens"))


def _prefix_and_suffix(
    tokenizer: Any, source: str, name: str, settings: Mapping[str, Any], names: Mapping[str, str]
) -> tuple[list[int], list[int]]:
    """The ids that go before and after a text."""
    if name in ("GPTNeoXTokenizer", "CodeLlamaTokenizer") or tokenizer.post_processor is None:
        # Beside a tokenizer.json, transformers ignores add_bos_token and add_eos_token.
        wanted = {"add_bos_token": name == "CodeLlamaTokenizer", **({} if source == "tokenizer.json" else settings)}
        prefix, suffix = (
            [tokenizer.token_to_id(names[role])] if wanted.get(f"add_{role}") and role in names else []
            for role in ("bos_token", "eos_token")
        )
        return prefix, suffix
    # A stand-in for the text, since no word is sure to be in every vocabulary.
    probe = Tokenizer(models.WordLevel({"text": _LAST_ID}, "text")).encode("text")
    ids = tokenizer.post_processor.process(probe).ids
    at = ids.index(_LAST_ID)
    return ids[:at], ids[at + 1 :]


def _layouts(tokenizer: Any, typed: bool, prefix: list[int], suffix: list[int]) -> list[Layout]:
    """Where the post-processor puts one text and a pair; none if the class adds other tokens than it does."""
    if tokenizer.post_processor is None:
        return []
    stand_ins = {"first": _LAST_ID, "second": _LAST_ID - 1}
    probe = Tokenizer(models.WordLevel(stand_ins, "first"))
    probe.post_processor = tokenizer.post_processor
    layouts: list[Layout] = [
        [
            (token - _LAST_ID - 1 if token in stand_ins.values() else token, kind * typed)
            for token, kind in zip(encoded.ids, encoded.type_ids, strict=True)
        ]
        for encoded in (probe.encode("first"), probe.encode("first", "second"))
    ]
    return layouts if [token for token, _ in layouts[0]] == [*prefix, -1, *suffix] else []


def _pieces(tokenizer: Any) -> tuple[Callable[[int], bytes], bool]:
    """Find out from the decoder's answers what it makes of a token inside a text, and of a space at the start."""
    join = tokenizer.decoder.decode if tokenizer.decoder else " ".join
    byte_level, byte_fallback = join(["Ã©"]) == "é", join(["<0x41>"]) == "A"
    before = len(join(["a"]))
    after = len(join(["a", "a"])) - before

    def inside(text: str) -> str:
        whole = str(join(["a", text, "a"]))
        return whole[before : len(whole) - after]

    def piece(token: int) -> bytes:
        text = tokenizer.id_to_token(token) if token <= _LAST_ID else None
        if text is None:
            return b""
        if byte_level:
            return from_letters(text)
        return (byte_fallback and single_byte(text)) or inside(text).encode()

    return piece, inside(SPACE + "a") != join([SPACE + "a"])
