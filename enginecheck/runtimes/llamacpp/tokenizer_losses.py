"""What conversion would lose of a checkpoint's tokenizer, stop tokens and chat template."""

from collections.abc import Mapping
from typing import Any

from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import MODEL_KEY, STOP_KEYS, TOKENS_KEY, SideFiles
from enginecheck.refusals import Findings
from enginecheck.refusals.words import listed
from enginecheck.text.gguf_tokens import Tokens
from enginecheck.text.lexicon import Lexicon

_TOKENIZER_CONFIG = "tokenizer_config.json"


def warn_of_losses(checkpoint: Checkpoint, lexicon: Lexicon, found: Findings) -> None:
    """None of these refuses: the model's program is the same without them."""
    files = SideFiles(checkpoint.folder)
    if lost := sorted(lexicon.stop_ids - _kept_stops(checkpoint.config or {}, files, lexicon)):
        names = listed(lost, 8, lambda token: f"{token} {lexicon.added.get(token, '')[:40]!r}".removesuffix(" ''"))
        found.warn("llamacpp.stop-token", f"after conversion, generation would not stop at {names}", "eos_token_id")
    if lexicon.template and (loss := _template_loss(files, lexicon.template)):
        found.warn("llamacpp.chat-template", *loss)


def _kept_stops(config: Mapping[str, Any], files: SideFiles, lexicon: Lexicon) -> frozenset[int]:
    """A GGUF gets one end token: the tokenizer's, or else a single id of config.json. llama.cpp adds some by name."""
    named = files.table(_TOKENIZER_CONFIG).get("eos_token")
    named = named.get("content") if isinstance(named, Mapping) else named
    inner = config.get("text_config")
    choices: list[object] = [token for token, text in lexicon.added.items() if text == named]
    choices += [table.get("eos_token_id") for table in (config, inner) if isinstance(table, Mapping)]
    metadata = {
        MODEL_KEY: "gemma4",  # the kind for which llama.cpp assumes no ids
        TOKENS_KEY: [lexicon.added.get(token, "-") for token in range(lexicon.size)],
        STOP_KEYS[0]: next((token for token in choices if type(token) is int), None),
    }
    return Tokens(metadata).stop_ids


def _template_loss(files: SideFiles, template: str) -> tuple[str, str] | None:
    if not files.table(_TOKENIZER_CONFIG):
        return (
            f"the chat template would be dropped, since the converter looks for one only beside {_TOKENIZER_CONFIG}",
            _TOKENIZER_CONFIG,
        )
    other = "chat_template.json"
    if files.text("chat_template.jinja") is None and files.text(other) is not None:
        taken = files.table(other).get("chat_template")
        if taken != template and not isinstance(taken, list):
            return f"the converter would take the chat template of {other}, and not that of {_TOKENIZER_CONFIG}", other
    return None
