"""Sample text through the tokenizer and back, which shows stages that do not fit the vocabulary."""

from itertools import islice

from enginecheck.refusals import Findings
from enginecheck.text.checks.headers import SPLIT
from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError

_SENTENCE = "The quick brown fox jumps over the lazy dog, and it is 42."
# Some base models were trained without line ends or other scripts. No chat model was.
_IN_A_CHAT = ("if a:\n    b\n\nc", "a café in 東京 🙂")
_WORDS, _FEWEST_WORDS, _MOST_SEARCHED = 32, 4, 20_000


def check_round_trip(codec: Codec, findings: Findings) -> None:
    """Warn if text does not come back, or is not cut into the tokens that the vocabulary has for it."""
    lexicon = codec.lexicon
    if lexicon.size < 256:  # a character model has only the letters of its training text
        return
    for sample in (_SENTENCE, *(_IN_A_CHAT if lexicon.template else ())):
        try:
            back = codec.decode(codec.encode(sample, add_special=False))
        except TextError as error:
            findings.warn("text.round-trip", f"the tokenizer fails on {sample!r}: {error}")
            return
        if back.strip(" ") != sample:
            lost = "loses every space" if " " not in back.strip(" ") else "changes text"
            findings.warn("text.round-trip", f"the tokenizer {lost}: {sample!r} comes back as {back!r:.120}")
            return
    if lexicon.dropout:
        findings.warn(SPLIT, f"BPE dropout is {lexicon.dropout:g}, so equal prompts are cut differently each time")
        return
    pieces = ((token, lexicon.piece(token)) for token in range(min(lexicon.size, _MOST_SEARCHED)))
    words = dict(islice((each for each in pieces if each[0] not in lexicon.added and _is_word(each[1])), _WORDS))
    ids = codec.encode("a" + b"".join(words.values()).decode(), add_special=False)
    if len(words) >= _FEWEST_WORDS and words.keys().isdisjoint(ids):
        example = next(iter(words.values())).decode()
        findings.warn(
            SPLIT, f"the merges do not fit the vocabulary: words such as {example!r} never become their token"
        )


def _is_word(piece: bytes) -> bool:
    return 2 < len(piece) < 20 and piece.startswith(b" ") and piece[1:].isalpha()
