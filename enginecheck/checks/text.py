"""The tokenizer, the stop set and the chat template, checked against the model. None of this ever refuses."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import ABSENT, UNUSABLE, SideFiles, declared_stops, obstacle
from enginecheck.refusals import CheckpointError, Findings, Notice

if TYPE_CHECKING:
    from enginecheck.engine.text.codec import Codec

_STOP_BEYOND = "text.stop-beyond-embedding"
_DAMAGED = "text.file-damaged"
_QUESTION, _ANSWER, _FOLLOW_UP = "Which way", "Due north", "How far"
_CONVERSATION = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]


def check_text_headers(checkpoint: Checkpoint, vocabulary: int, findings: Findings) -> None:
    """What shows without parsing the tokenizer. `vocabulary` is the number of rows in the embedding."""
    found = _obstacle(checkpoint)
    absent = found is not None and found.code == ABSENT
    if found:
        (findings.notes if absent else findings.warnings).append(found)
    files = SideFiles(checkpoint.folder)
    for token, place in declared_stops(checkpoint, files).items():
        # Without a tokenizer, an id in config.json is mostly the family's default, which nobody chose.
        if token >= vocabulary and not (absent and place.startswith("config.json")):
            message = f"the stop token {token} in {place} lies beyond the embedding's {vocabulary:,} rows"
            findings.warn(_STOP_BEYOND, message, place if checkpoint.container == "gguf" else "eos_token_id")
    for name, why in files.damaged.items():
        findings.warn(_DAMAGED, why, name)


def check_text(checkpoint: Checkpoint, vocabulary: int, findings: Findings) -> "Codec | None":
    """Parse the tokenizer and add what `check_text_headers` cannot see. Gives the Codec, if there is one."""
    from enginecheck.engine.text.codec import Codec
    from enginecheck.engine.text.errors import TextError

    if _obstacle(checkpoint):
        return None
    try:
        codec = Codec(checkpoint)
    except TextError as error:
        findings.warn(UNUSABLE, str(error))
        return None
    lexicon = codec.lexicon
    files = SideFiles(checkpoint.folder)
    declared = declared_stops(checkpoint, files)
    for name in sorted(lexicon.damaged.keys() - files.damaged.keys()):
        findings.warn(_DAMAGED, lexicon.damaged[name], name)

    used: set[int] = set()
    if lexicon.template or lexicon.template_fault:
        try:
            used = _check_template(codec, findings)
        except TextError as error:
            findings.warn("text.template-unusable", str(error), "chat_template")
    ordinary = range(vocabulary, min(lexicon.size, vocabulary + len(lexicon.added) + 1))
    users = (
        (_STOP_BEYOND, "the stop set has", codec.stop_ids - declared.keys()),
        ("text.template-beyond-embedding", "the chat template uses", used),
        ("text.tokens-beyond-embedding", "the tokenizer adds", {*lexicon.prefix, *lexicon.suffix}),
    )
    for code, user, tokens in users:
        if beyond := {token for token in tokens if token >= vocabulary}:
            findings.warn(code, f"{user} {_listed(codec, beyond)}, beyond the embedding's {vocabulary:,} rows")
    sizes = f"the tokenizer has {lexicon.size:,} ids and the embedding {vocabulary:,} rows"
    if any(token not in lexicon.added and lexicon.piece(token) for token in ordinary):
        findings.warn("text.tokens-beyond-embedding", f"{sizes}, so ordinary text can give ids that the model lacks")
    elif unused := {token for token in lexicon.added if token >= vocabulary} - used - codec.stop_ids:
        findings.note("text.unused-ids", f"{sizes}; nothing uses {_listed(codec, unused)}")
    return codec


def _obstacle(checkpoint: Checkpoint) -> Notice | None:
    try:
        return obstacle(checkpoint)
    except (CheckpointError, OSError) as error:
        return Notice(UNUSABLE, f"the tokenizer cannot be read: {error}")


def _check_template(codec: "Codec", findings: Findings) -> set[int]:
    """Gives the ids that the template uses."""
    lexicon = codec.lexicon
    prompt = codec.render(_CONVERSATION[:1])
    ids = codec.encode(prompt, add_special=False)
    if _QUESTION not in prompt:
        findings.warn("text.template-unusable", "the chat template leaves out the user's message", "chat_template")
    if lexicon.prefix and ids[: len(lexicon.prefix)] == lexicon.prefix:
        findings.note("text.bos-twice", "the chat template and the tokenizer both add BOS; the engine adds it once")
    ending = _turn_ending(codec)
    # An ending such as <|end|><|endoftext|> stops the model as long as one of its tokens does.
    if codec.stop_ids.isdisjoint(ending) and (marks := [token for token in ending if token in lexicon.added]):
        mark = next((token for token in marks if token in lexicon.control), None)
        if mark is None:
            mark = next((token for token in marks if lexicon.added[token].strip()), None)
        if mark is not None:
            message = f"the chat template ends a turn with {_listed(codec, [mark])}, which is in no stop set"
            findings.warn("text.turn-end-not-stop", message, "chat_template")
    # Branches that these messages do not reach, such as those for tools, still name their tokens.
    named = {token for token, text in lexicon.added.items() if text.strip() and text in (codec.chat_template or "")}
    return {*ids, *ending, *named}


def _turn_ending(codec: "Codec") -> list[int]:
    """The ids after an answer that closes the conversation, then those between an answer and the next question."""
    from enginecheck.engine.text.errors import TextError

    ids = []
    for messages in (_CONVERSATION[:2], _CONVERSATION):
        try:
            text = codec.render(messages, add_generation_prompt=False)
        except TextError:  # some templates take a single turn only
            continue
        ids += codec.encode(text.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0], add_special=False)
    return ids


def _listed(codec: "Codec", tokens: Collection[int], most: int = 3) -> str:
    shown = ", ".join(f"{codec.decode([token])!r:.40} (id {token})" for token in sorted(tokens)[:most])
    return shown + (f" and {len(tokens) - most:,} more" if len(tokens) > most else "")
