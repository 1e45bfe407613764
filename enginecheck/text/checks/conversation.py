"""A sample conversation through the chat template and the tokenizer, and where each reader would stop in it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import SideFiles
from enginecheck.refusals import Findings
from enginecheck.text.checks.headers import ADDS_EOS, SPLIT, TURN_END, embeds, transformers_stops, warn_of_turn_end
from enginecheck.text.checks.tokens import listed_tokens, text_of
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import MARKER

_UNUSABLE, _KEY = "text.template-unusable", "chat_template"
_QUESTION, _ANSWER, _FOLLOW_UP = "Which way", "Due north", "How far"
_CONVERSATION = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]
_ROOM = 1 << 16  # tokens; a template that writes more around one question is taken to be faulty


def check_conversation(checkpoint: Checkpoint, codec: Codec, tokens: Mapping[str, int], findings: Findings) -> set[int]:
    """Gives the ids that the template uses. `tokens` is the whole vocabulary."""
    if not (codec.lexicon.template or codec.lexicon.template_fault):
        return set()
    try:
        return _check(checkpoint, codec, tokens, findings)
    except TextError as error:
        findings.warn(_UNUSABLE, str(error), _KEY)
        return set()


def _check(checkpoint: Checkpoint, codec: Codec, tokens: Mapping[str, int], findings: Findings) -> set[int]:
    lexicon, source = codec.lexicon, codec.chat_template or ""
    prompt = codec.render(_CONVERSATION[:1])
    ids = _encode(codec, prompt)
    if _QUESTION not in prompt:
        findings.warn(_UNUSABLE, "the chat template leaves out the user's message", _KEY)
    if lexicon.prefix and ids[: len(lexicon.prefix)] == lexicon.prefix:
        findings.note("text.bos-twice", "the chat template and the tokenizer both add BOS; the engine adds it once")
    answered = []
    for messages in (_CONVERSATION[:2], _CONVERSATION):
        with suppress(TextError):  # some templates take a single turn only
            answered.append(codec.render(messages, add_generation_prompt=False))
    # What follows an answer that closes the conversation, then what is between an answer and the next question.
    endings = [text.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0] for text in answered]
    ending = [token for text in endings for token in _encode(codec, text)]
    # Branches that these messages do not reach, such as those for tools, still name their tokens.
    _check_markers(codec, tokens, [prompt, *answered, *dict.fromkeys(MARKER.findall(source))], findings)
    if not embeds(checkpoint):
        _check_ending(checkpoint, codec, tokens, "".join(endings[:1]), ending, findings)
        if lexicon.suffix and checkpoint.container != "gguf":
            message = f"the tokenizer of this chat model ends each prompt with {listed_tokens(codec, lexicon.suffix)}"
            findings.warn(ADDS_EOS, message, "add_eos_token")
    return {*ids, *ending, *(token for token, text in lexicon.added.items() if text.strip() and text in source)}


def _encode(codec: Codec, text: str) -> list[int]:
    return codec.encode(text, add_special=False, room=_ROOM)


def _check_markers(codec: Codec, tokens: Mapping[str, int], texts: Iterable[str], findings: Findings) -> None:
    """Each marker that has a token must become that token, wherever it stands."""
    split: set[str] = set()
    for text in texts:
        if written := Counter(marker for marker in MARKER.findall(text) if marker in tokens):
            pieces = (text_of(codec, token) for token in _encode(codec, text))
            split |= (written - Counter(marker for piece in pieces for marker in MARKER.findall(piece))).keys()
    if split:
        shown = listed_tokens(codec, [tokens[marker] for marker in split])
        findings.warn(SPLIT, f"the chat template writes {shown}, which the tokenizer cuts into pieces of text", _KEY)


def _check_ending(
    checkpoint: Checkpoint, codec: Codec, tokens: Mapping[str, int], text: str, ending: list[int], findings: Findings
) -> None:
    """An ending such as <|end|><|endoftext|> stops the model as long as one of its tokens does.

    `text` is what follows the last answer of a conversation.
    """
    lexicon = codec.lexicon
    if stops := [token for token in ending if token in codec.stop_ids]:
        files = SideFiles(checkpoint.folder)
        if checkpoint.container != "gguf" and set(stops).isdisjoint(transformers_stops(checkpoint, files)):
            warn_of_turn_end(checkpoint, files, listed_tokens(codec, stops[:1]), findings)
        return
    marks = [token for token in ending if token in lexicon.control]
    marks += [token for token in ending if lexicon.added.get(token, "").strip()]
    if (marker := MARKER.search(text)) and marker[0] not in tokens:
        why = f"{marker[0]!r}, which is no token of this tokenizer"
    elif marks:
        why = f"{listed_tokens(codec, marks[:1])}, which is in no stop set"
    elif marker and tokens[marker[0]] not in codec.stop_ids:
        why = f"{listed_tokens(codec, [tokens[marker[0]]])}, which is in no stop set"
    elif "eos_token" in (codec.chat_template or "") and "eos_token" not in lexicon.names:
        why = "eos_token, which the tokenizer does not name"
    else:
        return
    findings.warn(TURN_END, f"the chat template ends a turn with {why}", _KEY)
