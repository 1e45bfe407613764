"""What llama.cpp requires of a GGUF's tokenizer before it loads the model."""

from collections import Counter

from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import MODEL_KEY, PRE_KEY, TOKENS_KEY
from enginecheck.refusals import Findings, Program
from enginecheck.runtimes.llamacpp.pinned import known
from enginecheck.text.character_map import CharacterMap
from enginecheck.text.errors import TextError

_CORRECT = "Correct `KEY` in the GGUF, or convert the model again."
_CONVERT = "Convert the model again, with its tokenizer beside the weights."
_OTHER_VERSION = "Convert the model again with the converter of the llama.cpp that is to run it."

_START = "tokenizer.ggml."
_MERGES = f"{_START}merges"
_BPE = ("gpt2", "hybriddna", "whitespace")
_VERIFIED = (*_BPE, "llama", "gemma4", "bert", "t5")  # the others look up particular tokens as they load
_ROLES = (
    *("bos", "eos", "eot", "eom", "unknown", "seperator", "padding", "mask", "prefix", "suffix", "middle"),
    *(f"fim_{part}" for part in ("pre", "suf", "mid", "pad", "rep", "sep")),
)
_FLAGS = (
    *("add_bos_token", "add_eos_token", "add_sep_token", "add_space_prefix", "remove_extra_whitespaces"),
    *("clean_spaces", "dna_auto_tags", "normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents"),
)
_PREPEND = f"{_START}metaspace.prepend_scheme"
_MAP = f"{_START}precompiled_charsmap"
_PHI3_TOKENS = ("</s>", "<unk>", "<s>", "<|endoftext|>")
_WITH_MASK = ("jina-v2-de", "jina-v2-es", "jina-v2-code", "mmbert")
_BY_TOKEN = {f"{_START}scores": ("array[f32]", "array[i32]"), f"{_START}token_type": ("array[i32]",)}
_TYPES = {
    **dict.fromkeys((MODEL_KEY, PRE_KEY, _PREPEND), ("str",)),
    f"{_START}token_type_count": ("u32",),
    f"{_START}suppress_tokens": ("array[i32]",),
    **dict.fromkeys((TOKENS_KEY, _MERGES), ("array[str]",)),
    **{f"{_START}{role}_token_id": ("u32",) for role in _ROLES},
    **{_START + flag: ("bool",) for flag in _FLAGS},
    **_BY_TOKEN,
}


def judge_vocabulary(checkpoint: Checkpoint, architecture: str, found: Findings) -> None:
    """Refuse the first key of the tokenizer at which llama.cpp stops."""
    if fault := _first_fault(checkpoint, architecture, found):
        key, why, advice = fault
        why = f"llama.cpp does not load the vocabulary: {why}"
        found.refuse(Program(why, code="llamacpp.vocabulary", key=key, advice=advice))


def _first_fault(checkpoint: Checkpoint, architecture: str, found: Findings) -> tuple[str, str, str] | None:
    """A key, what is wrong with it, and the remedy."""
    metadata = checkpoint.config or {}
    model, pre = metadata.get(MODEL_KEY), metadata.get(PRE_KEY)
    for key, kinds in _TYPES.items():
        if (stored := checkpoint.types.get(key, kinds[0])) not in kinds:
            return key, f"{key} is stored as {stored}, and must be {kinds[0]}", _CORRECT
    if model not in known("tokenizers"):
        if model:
            return MODEL_KEY, f"it has no tokenizer {model!r:.60}", _OTHER_VERSION
        return MODEL_KEY, f"{MODEL_KEY} is missing", _CONVERT
    if model in ("none", "no_vocab"):
        key, table = f"{architecture}.vocab_size", checkpoint.tensors.get("token_embd.weight")
        if checkpoint.types.get(key) != "u32" or (table and table.shape[:1] != (metadata[key],)):
            return key, f"without a tokenizer it needs the embedding's rows in {key}", _CORRECT
        found.warn("llamacpp.no-tokenizer", "the file has no tokenizer, so llama.cpp takes token ids only", MODEL_KEY)
        return None
    if model not in _VERIFIED:
        why = f"llama.cpp has the tokenizer {model}, and enginecheck cannot vouch that it loads with these tokens"
        found.refuse(Program(why, code="llamacpp.unverified", key=MODEL_KEY))
    if model == "t5" and _MAP in metadata and not _maps_a_newline(checkpoint):
        return _MAP, f"{_MAP} is damaged", _CONVERT
    schemes = ("never", "first") if model in (*_BPE, "gemma4") else ("never", "first", "always")
    if metadata.get(_PREPEND, "never") not in schemes:
        return _PREPEND, f"{_PREPEND} must be {' or '.join(schemes)}", _CORRECT
    if model in _BPE and pre and pre not in known("pre-tokenizers"):
        return PRE_KEY, f"it has no pre-tokenizer {pre!r:.60}", _OTHER_VERSION
    merged = (model in _BPE and pre != "kimi-k2") or model == "gemma4"
    for key in (TOKENS_KEY, _MERGES) if merged else (TOKENS_KEY,):
        if key not in metadata:
            return key, f"{key} is missing", _CONVERT
    tokens = metadata[TOKENS_KEY]
    for key in _BY_TOKEN:
        if len(metadata.get(key, tokens)) < len(tokens):
            return key, f"{key} has {len(metadata[key]):,} entries for {len(tokens):,} tokens", _CONVERT
    name = str(metadata.get("general.name")).lower()
    if ("phi-3" in name or "phi3" in name) and pre not in _WITH_MASK and (lacking := set(_PHI3_TOKENS) - set(tokens)):
        why = f"general.name makes it treat the model as Phi-3, which needs the token {min(lacking)}"
        return "general.name", why, 'Set `KEY` in the GGUF to a name without "phi3" or "phi-3".'
    # Invalid UTF-8 is decoded as U+FFFD, so that different tokens with it can look the same.
    twice = next((text for text, count in Counter(tokens).items() if count > 1 and text and "\ufffd" not in text), None)
    advice = "Give each token of the tokenizer a text of its own, and convert the model again."
    return (TOKENS_KEY, f"the token {twice!r:.60} is listed twice", advice) if twice else None


def _maps_a_newline(checkpoint: Checkpoint) -> bool:
    """llama.cpp tokenizes one as it loads."""
    if checkpoint.types[_MAP] not in ("array[u8]", "array[i8]"):
        return False
    try:
        CharacterMap(bytes(byte & 0xFF for byte in (checkpoint.config or {})[_MAP]))("\n")
    except TextError:
        return False
    return True
