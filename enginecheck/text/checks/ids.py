"""The parsed tokenizer's ids, against the stop settings and the rows of the embedding."""

from collections.abc import Mapping

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import SETTINGS, STOP_KEYS, SideFiles, declared_stops
from enginecheck.refusals import Findings
from enginecheck.text.checks.headers import STOP_BEYOND, TOKENS_BEYOND
from enginecheck.text.checks.tokens import listed_tokens, text_of
from enginecheck.text.codec import Codec
from enginecheck.text.lexicon import MARKER


def check_stops(checkpoint: Checkpoint, codec: Codec, findings: Findings) -> None:
    """Warn of a stop id that is a piece of ordinary text, as one left over from another tokenizer is."""
    gguf, declared = checkpoint.container == "gguf", declared_stops(checkpoint, SideFiles(checkpoint.folder))
    for token in sorted(codec.stop_ids | declared.keys()):
        text = text_of(codec, token)
        if token in codec.lexicon.added:  # naming any text as eos_token makes it an added token
            ordinary = text.isspace() or (len(text) == 1 and text.isascii()) or (text.isalpha() and not text.isupper())
        else:
            ordinary = bool(text) and not MARKER.fullmatch(text.strip())
        if ordinary:
            place = declared.get(token, STOP_KEYS[0] if gguf else SETTINGS)
            harm = "answers are cut there"
            if token not in codec.stop_ids:
                harm = "generation_config.json overrides it, but a reader of config.json cuts answers there"
            message = f"the stop token {listed_tokens(codec, [token])} of {place} is ordinary text: {harm}"
            findings.warn("text.stop-ordinary-token", message, place if gguf else "eos_token_id")


def check_ids(
    checkpoint: Checkpoint,
    codec: Codec,
    tokens: Mapping[str, int],
    rows: int,
    in_template: set[int],
    findings: Findings,
) -> None:
    """Warn of each id beyond the embedding that something gives. Special tokens that nothing uses are a note."""
    lexicon = codec.lexicon
    declared = declared_stops(checkpoint, SideFiles(checkpoint.folder))
    left = {token for token in (*tokens.values(), *lexicon.prefix, *lexicon.suffix) if token >= rows} - declared.keys()

    pad = {tokens[text]} if (text := lexicon.names.get("pad_token", "")) in tokens else set()
    ordinary = {token for token in left if token not in lexicon.added and lexicon.piece(token)}
    words = (left & lexicon.added.keys()) - lexicon.control
    ordinary |= {token for token in words if not MARKER.fullmatch(lexicon.added[token])}
    users = (
        (STOP_BEYOND, None, "the stop set has", codec.stop_ids),
        ("text.template-beyond-embedding", None, "the chat template uses", in_template),
        (TOKENS_BEYOND, None, "the tokenizer adds", {*lexicon.prefix, *lexicon.suffix}),
        (TOKENS_BEYOND, "pad_token", "padded batches hold the pad token", pad),
        (TOKENS_BEYOND, None, "ordinary text can give", ordinary),
    )
    for code, key, user, used in users:
        if beyond := left.intersection(used):
            findings.warn(code, f"{user} {listed_tokens(codec, beyond)}, beyond the embedding's {rows:,} rows", key)
            left -= beyond
    if (unused := left & lexicon.added.keys()) and not ordinary:
        sizes = f"the tokenizer has {len(tokens):,} ids and the embedding {rows:,} rows"
        findings.note("text.unused-ids", f"{sizes}; nothing uses {listed_tokens(codec, unused)}")
