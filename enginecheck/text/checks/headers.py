"""What the GGUF metadata or the small side files show of the text, without parsing the tokenizer."""

import codecs
from collections.abc import Collection, Mapping
from typing import Any

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import (
    ABSENT,
    GENERATION,
    SETTINGS,
    TEMPLATE_KEY,
    UNUSABLE,
    SideFiles,
    chat_template,
    declared_stops,
    generation_stops,
    obstacle,
    token_ids,
    tokenizer_file,
    tokenizer_settings,
)
from enginecheck.refusals import CheckpointError, Findings, Notice

STOP_BEYOND = "text.stop-beyond-embedding"
TOKENS_BEYOND = "text.tokens-beyond-embedding"
TURN_END = "text.turn-end-not-stop"
ADDS_EOS = "text.prompt-ends-turn"
SPLIT = "text.token-split"
_BOM = "text.byte-order-mark"


def check_text_headers(checkpoint: Checkpoint, vocabulary: int, findings: Findings) -> None:
    """What shows without parsing the tokenizer. `vocabulary` is the number of rows in the embedding."""
    found = safe_obstacle(checkpoint)
    absent = found is not None and found.code == ABSENT
    if found:
        (findings.notes if absent else findings.warnings).append(found)
    files, gguf = SideFiles(checkpoint.folder), checkpoint.container == "gguf"
    if not (gguf or found):
        settings = tokenizer_settings(files)
        if files.damaged:
            findings.warn(UNUSABLE, next(iter(files.damaged.values())))
            files.damaged.clear()
        else:
            _check_side_files(checkpoint, files, settings, vocabulary, findings)
    for token, place in declared_stops(checkpoint, files).items():
        # Without a tokenizer, an id in config.json is mostly the family's default, which nobody chose.
        if token >= vocabulary and not (absent and place.startswith("config.json")):
            message = f"the stop token {token} in {place} lies beyond the embedding's {vocabulary:,} rows"
            findings.warn(STOP_BEYOND, message, place if gguf else "eos_token_id")
    if gguf and not absent:
        _check_metadata(checkpoint, vocabulary, findings)
    for name, why in files.damaged.items():
        findings.warn("text.file-damaged", why, name)
    for name in files.with_bom:
        harm = "puts into every prompt" if name.endswith(".jinja") else "cannot read"
        findings.warn(_BOM, f"{name} starts with a byte order mark (BOM), which transformers {harm}", name)


def safe_obstacle(checkpoint: Checkpoint) -> Notice | None:
    """Why the tokenizer cannot be used, if so; also where its folder cannot be read."""
    try:
        return obstacle(checkpoint)
    except (CheckpointError, OSError) as error:
        return Notice(UNUSABLE, f"the tokenizer cannot be read: {error}")


def embeds(checkpoint: Checkpoint) -> bool:
    """Whether it is an embedding model. Those pool at an appended EOS, and often keep their base's chat template."""
    if checkpoint.container == "gguf":
        return any(key.endswith(".pooling_type") and value for key, value in (checkpoint.config or {}).items())
    try:
        return checkpoint.folder.exists("modules.json")
    except (CheckpointError, OSError):
        return False


def warn_of_turn_end(checkpoint: Checkpoint, files: SideFiles, token: str, findings: Findings) -> None:
    """transformers stops only at the ids of generation_config.json, or without that file at those of config.json."""
    source = "config.json" if files.text(GENERATION) is None else GENERATION
    # Without the file, a config that names no stop token leaves the choice to its caller. So does stock Qwen3.5.
    stock = str((checkpoint.config or {}).get("model_type")).startswith("qwen3_5")
    if source != GENERATION and (stock or not declared_stops(checkpoint, files)):
        return
    message = f"the chat template ends a turn with {token}, which eos_token_id in {source} lacks"
    findings.warn(TURN_END, f"{message}, so transformers runs past it", "eos_token_id")


def transformers_stops(checkpoint: Checkpoint, files: SideFiles) -> Collection[int]:
    """The ids at which transformers' `generate` stops. A generation_config.json that names none gives none."""
    if files.text(GENERATION) is None or GENERATION in files.damaged:
        return generation_stops(checkpoint, files)
    return token_ids(files.table(GENERATION).get("eos_token_id"))


def _check_metadata(checkpoint: Checkpoint, vocabulary: int, findings: Findings) -> None:
    metadata = checkpoint.config or {}
    for role in ("bos", "padding"):
        key = f"tokenizer.ggml.{role}_token_id"
        # Some converters write -1 for "none" as an unsigned number.
        if any(vocabulary <= token < 0xFFFFFFFF for token in token_ids(metadata.get(key))):
            findings.warn(TOKENS_BEYOND, f"{key} is {metadata[key]}, beyond the embedding's {vocabulary:,} rows", key)
    if isinstance(template := metadata.get(TEMPLATE_KEY), str) and template:
        _check_template_text(template, TEMPLATE_KEY, findings)
        if metadata.get(key := "tokenizer.ggml.add_eos_token") is True and not embeds(checkpoint):
            findings.warn(ADDS_EOS, f"{key} is on in a chat model, so llama.cpp ends each prompt with EOS", key)


def _check_side_files(
    checkpoint: Checkpoint, files: SideFiles, settings: Mapping[str, Any], vocabulary: int, findings: Findings
) -> None:
    files.with_bom += _with_bom(checkpoint)
    ids = _listed_ids(files, settings)
    pad, eos = (_text_of(settings.get(role)) for role in ("pad_token", "eos_token"))
    pads = {SETTINGS: ids.get(pad), GENERATION: files.table(GENERATION).get("pad_token_id")}
    pads["config.json"] = (checkpoint.config or {}).get("pad_token_id")
    for place, token in pads.items():
        if type(token) is int and token >= vocabulary:
            message = f"the pad token {token} in {place} lies beyond the embedding's {vocabulary:,} rows"
            findings.warn(TOKENS_BEYOND, f"{message}, so padded batches fail", "pad_token")
            break
    template, fault = chat_template(files, settings)
    if fault:
        findings.warn("text.template-unusable", fault, "chat_template")
    if not template:
        return
    _check_template_text(template, "chat_template", findings)
    if settings.get(key := "add_eos_token") is True and not embeds(checkpoint):
        message = f"{key} is on in a chat model, so transformers 4 and a converted GGUF end each prompt with EOS"
        findings.warn(ADDS_EOS, message, key)
    if settings.get(key := "split_special_tokens") is True:
        findings.warn(SPLIT, f"{key} is on, so the chat template's special tokens are encoded as text", "chat_template")
    if eos and (eos in template or "eos_token" in template) and not embeds(checkpoint):
        stops = transformers_stops(checkpoint, files)
        written = {token for text, token in ids.items() if text == eos or (token in stops and text in template)}
        # The end of a turn may be any token that the template writes, so warn only if none of them stops.
        if written.isdisjoint(stops) and (eos in ids or not stops):
            warn_of_turn_end(checkpoint, files, f"{eos!r:.40}" + (f" (id {ids[eos]})" if eos in ids else ""), findings)


def _check_template_text(template: str, key: str, findings: Findings) -> None:
    if template.startswith("\ufeff"):
        findings.warn(_BOM, "the chat template starts with a byte order mark (BOM), which goes into every prompt", key)


def _with_bom(checkpoint: Checkpoint) -> list[str]:
    """The tokenizer's own files are large, so only their first bytes are read."""
    source, folder = tokenizer_file(checkpoint.folder), checkpoint.folder
    names = {"tokenizer.json": ["tokenizer.json"], "vocab.json": ["vocab.json", "merges.txt"]}.get(source or "", [])
    try:
        return [name for name in names if folder.read_range(name, 0, 3) == codecs.BOM_UTF8]
    except (CheckpointError, OSError):  # parsing it tells what is wrong
        return []


def _listed_ids(files: SideFiles, settings: Mapping[str, Any]) -> dict[str, int]:
    """The added tokens that the side files list. transformers 5 no longer writes such a list."""
    if (listed := settings.get("added_tokens_decoder")) is None:
        return {text: token for text, token in files.table("added_tokens.json").items() if type(token) is int}
    entries = listed.items() if isinstance(listed, dict) else ()
    return {_text_of(entry): int(token) for token, entry in entries if token.isdecimal() and len(token) < 20}


def _text_of(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
