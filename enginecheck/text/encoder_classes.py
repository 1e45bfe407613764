"""The tokenizer classes of transformers' encoders, each of which builds its own stages around a vocabulary."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from enginecheck.text.errors import TextError
from enginecheck.text.growth import require_bounded
from enginecheck.text.lexicon import SPACE

_BERT = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_ROBERTA = {"bos_token": "<s>", "eos_token": "</s>", "sep_token": "</s>", "cls_token": "<s>"}
_ROBERTA |= {f"{role}_token": f"<{role}>" for role in ("unk", "pad", "mask")}
_DEBERTA = _BERT | {"bos_token": "[CLS]", "eos_token": "[SEP]"}
TOKENS: dict[str, dict[str, str]] = {
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "MPNetTokenizer": _ROBERTA | {"unk_token": "[UNK]"},
    "RobertaTokenizer": _ROBERTA,
    "XLMRobertaTokenizer": _ROBERTA,
    "AlbertTokenizer": _DEBERTA | {"unk_token": "<unk>", "pad_token": "<pad>"},
    "DebertaV2Tokenizer": _DEBERTA,
    "T5Tokenizer": {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
}
"""Each class, with the special tokens that it has unless the settings name others."""

_UNKNOWN_IDS = {"XLMRobertaTokenizer": 3, "AlbertTokenizer": 1, "DebertaV2Tokenizer": 1, "T5Tokenizer": 2}  # Unigram
_TYPED = ("BertTokenizer", "DebertaV2Tokenizer")


def gives_types(name: str, settings: Mapping[str, Any]) -> bool:
    """Whether the tokenizer's output has token_type_ids. Without them, a model takes every token as of type 0."""
    named = settings.get("model_input_names")
    return "token_type_ids" in named if isinstance(named, list) else name in _TYPED


def from_json(name: str, data: bytes, settings: Mapping[str, Any]) -> tuple[Any, list[Any]]:
    """The class's tokenizer for the vocabulary and character map in a tokenizer.json, and the file's added tokens."""
    document = json.loads(data)
    given = document.get("normalizer") or {}
    maps = [each.get("precompiled_charsmap") for each in given.get("normalizers", [given])]
    character_map = next((base64.b64decode(each) for each in maps if each), None)
    model = document["model"]
    merges = [tuple(each.split(" ") if isinstance(each, str) else each) for each in model.get("merges", ())]
    tokenizer = build(name, model["vocab"], settings, merges, character_map)
    if name == "AlbertTokenizer":  # the one class that lets the file's post-processor stand
        empty = {"type": "WordLevel", "vocab": {}, "unk_token": ""}
        bare = json.dumps({"model": empty, "post_processor": document.get("post_processor")})
        require_bounded(bare.encode())
        if (stored := Tokenizer.from_str(bare).post_processor) is not None:
            tokenizer.post_processor = stored
    return tokenizer, document.get("added_tokens") or []


def from_lines(name: str, data: bytes, settings: Mapping[str, Any]) -> Any:
    """The class's tokenizer for a vocab.txt."""
    lines = data.decode("utf-8-sig").removesuffix("\n").split("\n")
    return build(name, {line.rstrip(): token for token, line in enumerate(lines)}, settings)


def build(
    name: str, vocabulary: Any, settings: Mapping[str, Any], merges: Any = (), character_map: bytes | None = None
) -> Any:
    """A tokenizer with all the stages of the class but its post-processor, which needs the added tokens' ids."""
    unknown = settings.get("unk_token") or TOKENS[name]["unk_token"]
    unknown = unknown["content"] if isinstance(unknown, dict) else unknown
    if isinstance(vocabulary, list) != (name in _UNKNOWN_IDS):
        raise TextError(f"its kind of vocabulary is not the one that {name} takes")
    if name in _UNKNOWN_IDS:
        pieces, unknown_id = list(map(tuple, vocabulary)), _UNKNOWN_IDS[name]
        if name == "DebertaV2Tokenizer":
            unknown_id = pieces.index((unknown, 0.0)) if (unknown, 0.0) in pieces else settings.get("unk_id", 1)
        tokenizer = Tokenizer(models.Unigram(pieces, unknown_id, False))
        stages = _unigram_stages(name, settings, [normalizers.Precompiled(character_map)] if character_map else [])
    elif name == "RobertaTokenizer":
        tokenizer = Tokenizer(models.BPE(vocabulary, list(merges)))
        stages = None, pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space"))), decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
        chinese, lower = (bool(settings.get(key, True)) for key in ("tokenize_chinese_chars", "do_lower_case"))
        normalizer = normalizers.BertNormalizer(True, chinese, settings.get("strip_accents"), lower)
        stages = normalizer, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece(cleanup=False)
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = stages
    if name == "T5Tokenizer":
        tokenizer.add_special_tokens([text for text, _ in vocabulary if text.startswith("<extra_id_")])
    return tokenizer


def _unigram_stages(name: str, settings: Mapping[str, Any], mapped: list[Any]) -> tuple[Any, Any, Any]:
    deberta, albert = name == "DebertaV2Tokenizer", name == "AlbertTokenizer"
    steps: list[Any] = []
    if albert:
        steps += [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
        steps += [] if settings.get("keep_accents") else [normalizers.NFKD(), normalizers.StripAccents()]
    if (albert or deberta) and settings.get("do_lower_case", albert):
        steps.append(normalizers.Lowercase())
    steps += mapped
    words: list[Any] = [pre_tokenizers.WhitespaceSplit()]
    if deberta:
        trim = normalizers.Strip(left=False, right=True)
        if mapped:
            steps += [trim, normalizers.Replace(Regex(" {2,}"), " ")]
        else:
            steps += [normalizers.Replace(Regex(r"\s{2,}|[\n\r\t]"), " "), normalizers.NFC(), trim]
        words = [pre_tokenizers.Punctuation("isolated")] if settings.get("split_by_punct") else []
    scheme = (
        "always" if name == "T5Tokenizer" or settings.get("add_prefix_space", True) else "first" if deberta else "never"
    )
    words.append(pre_tokenizers.Metaspace(SPACE, scheme))
    return normalizers.Sequence(steps), pre_tokenizers.Sequence(words), decoders.Metaspace(SPACE, scheme)


def post_processor(tokenizer: Any, name: str, settings: Mapping[str, Any], names: Mapping[str, str]) -> Any:
    """What puts the class's special tokens around a text and between a pair."""
    if name == "T5Tokenizer":
        end = [("</s>", tokenizer.token_to_id(names["eos_token"]))]
        return processors.TemplateProcessing(single="$A </s>", pair="$A </s> $B </s>", special_tokens=end)
    roles = ("bos_token", "eos_token") if name == "XLMRobertaTokenizer" else ("cls_token", "sep_token")
    first, separator = ((names[role], tokenizer.token_to_id(names[role])) for role in roles)
    if name in ("RobertaTokenizer", "MPNetTokenizer", "XLMRobertaTokenizer"):
        trims = name != "XLMRobertaTokenizer" and bool(settings.get("trim_offsets", True))
        return processors.RobertaProcessing(separator, first, trims, bool(settings.get("add_prefix_space")))
    return processors.BertProcessing(separator, first)
