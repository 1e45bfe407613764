"""`sanitize_control_tokens`: a control token that a message spells is encoded as text, as in transformers.

The tokens are bracketed by two private-use characters before the template runs, which tells them from its own.
"""

import re
from collections.abc import Callable, Collection, Iterable

from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import Lexicon, Sanitising

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"


class Sanitiser:
    """`literals` are the template's own texts. An added token that is in one of them is a control token too."""

    def __init__(self, lexicon: Lexicon, setting: Sanitising, literals: Collection[str]) -> None:
        self._encode, self._as_text = lexicon.encode, setting.encode_as_text
        self._ids = {text: token for token, text in lexicon.added.items()}
        listed, written = setting.listed, "\0".join(literals)
        if listed is None:
            listed = frozenset(text for text in self._ids if text.strip() and text in written)
        self._control = re.compile(_any_of(self._ids.keys() & (setting.special | listed)))
        self._bracketed = re.compile(f"{_OPEN}({_any_of(self._ids)}){_CLOSE}|[{_OPEN}{_CLOSE}]")

    def escape(self, text: str) -> str:
        """A message's text, with its control tokens bracketed."""
        bare = text.replace(_OPEN, "").replace(_CLOSE, "")
        return self._control.sub(lambda found: _OPEN + found[0] + _CLOSE, bare)

    def encode(self, text: str) -> list[int]:
        """The ids of a conversation that was rendered from escaped messages."""
        first, *rest = self._bracketed.split(text)
        ids = self._encode(first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            if token:  # else the template has cut the pair of brackets apart
                spelled = self._inside(self._as_text, token)
                if self._ids[token] in spelled:
                    raise TextError(f"a message holds {token!r:.60}, which this tokenizer cannot encode as plain text")
                ids += spelled
            if following:
                ids += self._inside(self._encode, following)
        return ids

    def _inside(self, encode: Callable[[str], list[int]], text: str) -> list[int]:
        """Encoding after a newline avoids the space that SentencePiece puts before the start of a text."""
        newline, both = self._encode("\n"), encode("\n" + text)
        return both[len(newline) :] if both[: len(newline)] == newline else encode(text)


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True) if token) or "(?!)"
