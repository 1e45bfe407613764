"""The tokenizer, the stop set and the chat template, checked against the model. None of this ever refuses."""

from typing import TYPE_CHECKING

from enginecheck.loader.checkpoint import Checkpoint
from enginecheck.loader.vocabulary import UNUSABLE
from enginecheck.refusals import Findings
from enginecheck.text.checks.headers import check_text_headers, safe_obstacle

if TYPE_CHECKING:
    from enginecheck.text.codec import Codec

__all__ = ["check_text", "check_text_headers"]


def check_text(
    checkpoint: Checkpoint, vocabulary: int, findings: Findings, generates: bool = True, codec: "Codec | None" = None
) -> "Codec | None":
    """Add what `check_text_headers` cannot see. Gives the Codec, which it parses unless it is given one."""
    from enginecheck.text.checks.conversation import check_conversation
    from enginecheck.text.checks.ids import check_ids, check_stops
    from enginecheck.text.checks.round_trip import check_round_trip
    from enginecheck.text.codec import Codec
    from enginecheck.text.errors import TextError

    if safe_obstacle(checkpoint):
        return None
    found = Findings()
    try:
        codec = codec or Codec(checkpoint)
        for name, why in sorted(codec.lexicon.damaged.items()):
            found.warn("text.file-damaged", why, name)
        if generates:  # an encoder never stops, and its tokenizer may well lose case and accents
            check_stops(checkpoint, codec, found)
            check_round_trip(codec, found)
        tokens = codec.lexicon.tokens()
        in_template = check_conversation(checkpoint, codec, tokens, found) if generates else set()
        check_ids(checkpoint, codec, tokens, vocabulary, in_template, found)
    except TextError as error:
        found.warn(UNUSABLE, str(error))
    # A fault that the side files already showed has the same code and key.
    known = {(each.code, each.key) for each in findings.warnings}
    findings.warnings += [each for each in found.warnings if (each.code, each.key) not in known]
    findings.notes += found.notes
    return codec
