"""What `ollama create` makes of the tokenizer beside a safetensors checkpoint. None of it refuses."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import SETTINGS, SideFiles, chat_template, tokenizer_settings
from enginecheck.refusals import Findings

_TOKENIZER = "tokenizer.json"
# The converter knows a pre-tokenizer by the SHA-256 of its Split patterns. Its llama.cpp has these four of the six.
_KNOWN = {
    "d98f9631be1e9607a9848c26c1f9eac1aa9fc21ac6ba82a2fc0741af9780a48f": "llama-bpe",
    "03df5c5863ad70781dcfdef491ead25140f895fe8010964be0daefe27be32b02": "deepseek-llm",
    "21cde974d587f0d54dc8d56b183cc1e6239600172035c68fbd6d4b9f8da0576e": "deepseek-coder",
    "1ff7f41064896984db5d1bb6ff64fa4bc29007d08c1b439e505b7392777a319e": "qwen2",
}
# The classes that are converted for llama.cpp. The Go engine has each other family's own pre-tokenizer built in.
_FOR_LLAMA_CPP = tuple(
    f"{name}ForCausalLM" for name in ("Llama", "Mixtral", "Gemma", "Gemma2", "Phi3", "Qwen2", "Cohere")
)


def check_conversion(checkpoint: Checkpoint, found: Findings) -> None:
    """Warn of what the converted model's text would lose."""
    files, named = SideFiles(checkpoint.folder), (checkpoint.config or {}).get("architectures")
    name = str(named[0]) if isinstance(named, list) and named else ""
    sentencepiece, text = checkpoint.folder.exists("tokenizer.model"), files.text(_TOKENIZER) or ""
    if not (sentencepiece or text):
        message = f"`ollama create` stops without a {_TOKENIZER} or a tokenizer.model beside the weights"
        found.warn("ollama.no-tokenizer", message, _TOKENIZER)
        return
    settings = files.table(SETTINGS)
    if not sentencepiece:
        _check_cuts(_section(text, "pre_tokenizer"), name, found)
    if not name.startswith("Gemma4"):  # whose prompt is rendered in Go
        _check_bos(_section(text, "post_processor"), settings, found)
        _check_template(files, settings, found)


def _section(text: str, key: str) -> Mapping[str, Any]:
    """One object of tokenizer.json, without the time that parsing its vocabulary would take."""
    start = re.search(rf'"{key}"\s*:\s*(?=\{{)', text)
    try:
        return json.JSONDecoder().raw_decode(text, start.end())[0] if start else {}
    except (ValueError, RecursionError):  # --deep names the damage
        return {}


def _tables(value: object) -> Iterator[Mapping[str, Any]]:
    return (each for each in (value if isinstance(value, list) else ()) if isinstance(each, Mapping))


def _check_cuts(pre: Mapping[str, Any], name: str, found: Findings) -> None:
    steps = list(_tables(pre.get("pretokenizers")))
    if not any(step.get("type") == "ByteLevel" for step in (pre, *steps)):
        if not name.startswith("Gemma4"):
            message = f"without a tokenizer.model, Ollama takes {_TOKENIZER} for a byte-level BPE, which it is not"
            found.warn("ollama.tokenizer-kind", message, _TOKENIZER)
        return
    patterns = _tables([step.get("pattern") for step in steps if step.get("type") == "Split"])
    digest = hashlib.sha256("".join(str(each.get("Regex", "")) for each in patterns).encode(errors="replace"))
    if name in _FOR_LLAMA_CPP and digest.hexdigest() not in _KNOWN:
        message = "Ollama does not know this pre-tokenizer and would use its default, which cuts text into other tokens"
        found.warn("ollama.pre-tokenizer", message, _TOKENIZER)


def _check_bos(post: Mapping[str, Any], settings: Mapping[str, Any], found: Findings) -> None:
    starts = [next(_tables(step.get("single")), {}) for step in (post, *_tables(post.get("processors")))]
    if any("SpecialToken" in each for each in starts) and settings.get("add_bos_token") is not True:
        message = f"{_TOKENIZER} starts each text with BOS, which Ollama does only if {SETTINGS} has add_bos_token"
        found.warn("ollama.bos", message, "add_bos_token")


def _check_template(files: SideFiles, settings: Mapping[str, Any], found: Findings) -> None:
    if settings.get("chat_template"):
        note_jinja(found)
    elif chat_template(files, tokenizer_settings(files))[0]:
        message = f"Ollama looks for a chat template only in {SETTINGS}, so it would pass messages on as bare text"
        found.warn("ollama.template", message, "chat_template")


def note_jinja(found: Findings) -> None:
    """Which template `ollama create` picks shows only in the manifest that it writes."""
    message = "Ollama takes the one of its own templates that is most like the chat template, or none"
    found.note("ollama.template-guessed", f"{message}: check ollama://NAME once it is created")
