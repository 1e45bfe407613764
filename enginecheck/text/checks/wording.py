"""Tokens in messages."""

from collections.abc import Collection

from enginecheck.text.codec import Codec


def text_of(codec: Codec, token: int) -> str:
    """A token's text inside a sentence."""
    return codec.lexicon.added.get(token) or codec.lexicon.piece(token).decode(errors="replace")


def listed(codec: Codec, tokens: Collection[int], most: int = 3) -> str:
    """The first few, each with its text and id."""
    shown = ", ".join(f"{text_of(codec, token)!r:.40} (id {token})" for token in sorted(tokens)[:most])
    return shown + (f" and {len(tokens) - most:,} more" if len(tokens) > most else "")
