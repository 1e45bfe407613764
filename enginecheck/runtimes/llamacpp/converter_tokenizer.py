"""What the converter requires of the tokenizer beside a safetensors checkpoint, and of the JSON files that it opens."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from enginecheck.loader import Checkpoint
from enginecheck.refusals import CheckpointError, Findings, Program
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter
from enginecheck.runtimes.runtime import OTHER_ENGINE
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import Lexicon

if TYPE_CHECKING:
    from enginecheck.text.from_sentencepiece import SentencePieceModel

_TOKENIZER, _TOKENIZER_CONFIG, _SENTENCEPIECE = "tokenizer.json", "tokenizer_config.json", "tokenizer.model"
_RESTORE = "Copy `KEY` from the base model."
_RESIZE = "Call `model.resize_token_embeddings(len(tokenizer))` and save the model again."
_NULL = "Set `KEY` to `null` in config.json."
_KINDS = range(1, 7)  # of a SentencePiece model's pieces
_UNIGRAM = "sentencepiece.bpe.model"
_CUTS_ROWS = ("gemma3", "gemma-embedding")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")

# How the converter lists the tokens. "sentencepiece": from tokenizer.model, cut or padded to the embedding's rows.
# "padded": through transformers, padded to them. "exact": through transformers, as many as the tokenizer has.
TokenSource = Literal["sentencepiece", "padded", "exact"]


def judge_tokenizer(
    checkpoint: Checkpoint, converter: Converter, config: ConverterConfig, lexicon: Lexicon | TextError, found: Findings
) -> None:
    """Raises Unconvertible where the converter stops, and refuses where llama.cpp would not load its vocabulary.

    `lexicon` is the tokenizer as transformers builds it, or the reason why there is none.
    """
    architecture = converter.architecture
    names = ["config.json", _TOKENIZER, _TOKENIZER_CONFIG, "chat_template.json"]
    tables = {name: _table(checkpoint, name) for name in names}
    _require_token_ids(checkpoint.config or {}, converter.any_pad)
    rows = config.need("vocab_size")
    if converter.vocabulary == "xlm-roberta" and _takes_unigram_file(checkpoint, tables, rows):
        return
    source, wanted = _token_source(checkpoint, converter, tables), converter.tokenizer_type
    if wanted and (kind := _inner(tables[_TOKENIZER], "model").get("type", wanted)) != wanted:
        why = f"the converter writes this family's vocabulary as {wanted}, and the tokenizer is {kind!s:.40}"
        found.refuse(Program(why, code="llamacpp.vocabulary", key=_TOKENIZER, advice=OTHER_ENGINE))
    if architecture == "mamba2" and rows % (step := config.given.get("pad_vocab_size_multiple") or 16):
        why = f"the converter pads the vocabulary to a multiple of {step}, and not the embedding's {rows:,} rows"
        found.refuse(_unloadable(why, "pad_vocab_size_multiple", "Set `KEY` to `1` in config.json."))
    if rows % converter.padding:
        why = f"the converter pads the vocabulary to a multiple of {converter.padding}, and not the embedding's rows"
        advice = f"Call `model.resize_token_embeddings(pad_to_multiple_of={converter.padding})` and save it again."
        found.refuse(_unloadable(why, "vocab_size", advice))
    if source == "sentencepiece":
        _table(checkpoint, "added_tokens.json")
        model = _sentencepiece(checkpoint)
        if architecture == "phi3":  # the others leave out the ids beyond the embedding
            _require_rows({len(model.added(*_KINDS)) - 1: "", **_listed_ids(tables)}, rows)
        return
    for name in (
        () if "added_tokens_decoder" in tables[_TOKENIZER_CONFIG] else ("added_tokens.json", "special_tokens_map.json")
    ):
        _table(checkpoint, name)
    if isinstance(lexicon, TextError):
        raise Unconvertible(_TOKENIZER, f"it needs a usable tokenizer: {lexicon}", _RESTORE)
    vocabulary = _inner(_inner(tables[_TOKENIZER], "model"), "vocab")
    ids = {token: text for text, token in lexicon.tokens().items()}
    _require_rows(ids, rows)
    if source == "exact" and len(ids) < rows:
        why = f"the converter would list {len(ids):,} tokens, and not pad them to the embedding's {rows:,} rows"
        found.refuse(_unloadable(why, _TOKENIZER, _RESIZE))
    elif architecture in _CUTS_ROWS and (kept := len(vocabulary) + len(_added_tokens(tables))) < rows:
        why = (
            f"without {_SENTENCEPIECE}, the converter would cut the embedding to {kept:,} rows and list {rows:,} tokens"
        )
        found.refuse(_unloadable(why, _TOKENIZER, f"Copy `{_SENTENCEPIECE}` from the base model."))
    if converter.needs_bos:
        if not tables[_TOKENIZER_CONFIG].get("add_bos_token"):
            why, advice = "it needs add_bos_token in this family", "Set `add_bos_token` to `true` in `KEY`."
            raise Unconvertible(_TOKENIZER_CONFIG, why, advice)
        why = "the converter needs add_bos_token, which transformers 5 drops as it loads the tokenizer"
        found.warn("llamacpp.old-transformers", why, _TOKENIZER_CONFIG)
    for text in converter.named_tokens:
        if text not in lexicon.added.values():
            raise Unconvertible(_TOKENIZER, f"it needs the added token {text} in this family", _RESTORE)


def _unloadable(why: str, key: str, advice: str) -> Program:
    return Program(f"the GGUF would not load: {why}", code="llamacpp.vocabulary", key=key, advice=advice)


def _table(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """A JSON file as the converter opens it; empty if it is not there."""
    try:
        data = checkpoint.folder.read(name)
        if data and data.startswith(b"\xef\xbb\xbf"):
            raise Unconvertible(name, f"{name} starts with a byte order mark", "Save `KEY` as UTF-8 without one.")
        table = {} if data is None else json.loads(data.decode())
    except (CheckpointError, OSError, ValueError, RecursionError) as error:
        raise Unconvertible(name, f"it cannot read {name}: {error}", _RESTORE) from None
    if not isinstance(table, dict):
        raise Unconvertible(name, f"{name} holds no JSON object", _RESTORE)
    return table


def _inner(table: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    return value if isinstance(value := table.get(key), Mapping) else {}


def _require_token_ids(config: Mapping[str, Any], any_pad: bool) -> None:
    for key in (f"{role}_token_id" for role in _ROLES if not (any_pad and role == "pad")):
        inside = config.get(key) is None
        token = (_inner(config, "text_config") if inside else config).get(key)
        if type(token) is int and token < 0:
            raise Unconvertible("text_config." * inside + key, f"{key} is {token}, and must not be negative", _NULL)


def _token_source(checkpoint: Checkpoint, converter: Converter, tables: Mapping[str, Any]) -> TokenSource:
    kind = converter.vocabulary
    if converter.architecture == "phi3" and tables[_TOKENIZER_CONFIG].get("tokenizer_class") == "GPT2Tokenizer":
        return "padded"
    if kind in ("llama", "either", "sentencepiece") and checkpoint.folder.exists(_SENTENCEPIECE):
        return "sentencepiece"
    if kind == "sentencepiece":
        raise Unconvertible(_SENTENCEPIECE, f"it needs {_SENTENCEPIECE} for this family", _RESTORE)
    if kind == "own-code" and "auto_map" not in tables[_TOKENIZER_CONFIG]:
        raise Unconvertible(_TOKENIZER_CONFIG, "it needs the publisher's own tokenizer class for this family", _RESTORE)
    model, decoder = (_inner(tables[_TOKENIZER], key) for key in ("model", "decoder"))
    byte_fallback = model.get("type") == "BPE" and model.get("byte_fallback") and decoder.get("type") == "Sequence"
    if kind == "byte-fallback" and not byte_fallback:
        raise Unconvertible(_TOKENIZER, f"it needs a {_TOKENIZER} with byte-fallback BPE for this family", _RESTORE)
    return "exact" if byte_fallback and kind in ("llama", "byte-fallback") else "padded"


def _takes_unigram_file(checkpoint: Checkpoint, tables: Mapping[str, Any], rows: int) -> bool:
    """Whether it reads a SentencePiece model. If not, it can do with tokenizer.json."""
    if checkpoint.folder.exists(_UNIGRAM):
        model = _sentencepiece(checkpoint, _UNIGRAM)
        if not model.is_unigram:
            raise Unconvertible(_UNIGRAM, f"it needs {_UNIGRAM} to be a Unigram model", _RESTORE)
        _require_rows({len(model.added(*_KINDS)) - 1: ""}, rows)
        return True
    mapped = isinstance(_inner(tables[_TOKENIZER], "normalizer").get("precompiled_charsmap"), str)
    if not mapped or _inner(tables[_TOKENIZER], "model").get("type") != "Unigram":
        raise Unconvertible(_UNIGRAM, f"it needs {_UNIGRAM} for this tokenizer", _RESTORE)
    return False


def _added_tokens(tables: Mapping[str, Any]) -> list[Any]:
    return listed if isinstance(listed := tables[_TOKENIZER].get("added_tokens"), list) else []


def _listed_ids(tables: Mapping[str, Any]) -> dict[int, str]:
    """The added tokens under the ids that the files state."""
    entries = [(each.get("id"), each) for each in _added_tokens(tables) if isinstance(each, dict)]
    entries += _inner(tables[_TOKENIZER_CONFIG], "added_tokens_decoder").items()
    return {
        int(str(token)): str(entry.get("content"))
        for token, entry in entries
        if isinstance(entry, dict) and str(token).isdecimal() and len(str(token)) < 20
    }


def _sentencepiece(checkpoint: Checkpoint, name: str = _SENTENCEPIECE) -> "SentencePieceModel":
    from enginecheck.text.from_sentencepiece import SentencePieceModel

    try:
        return SentencePieceModel(checkpoint.folder.read(name) or b"")
    except (TextError, CheckpointError, OSError) as error:
        raise Unconvertible(name, f"it cannot read {name}: {error}", _RESTORE) from None


def _require_rows(ids: Mapping[int, str], rows: int) -> None:
    if (last := max(ids, default=0)) >= rows:
        token = f"the token {ids[last]!r:.60}" if ids[last] else "a token"
        why = f"{token} has the id {last:,}, beyond the embedding's {rows:,} rows"
        raise Unconvertible("vocab_size", why, f"{_RESIZE} If training never used that token, remove it instead.")
