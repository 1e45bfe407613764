"""Tokens in messages."""

from collections.abc import Collection

from enginecheck.refusals.words import listed
from enginecheck.text.codec import Codec


def text_of(codec: Codec, token: int) -> str:
    """A token's text inside a sentence."""
    return codec.lexicon.added.get(token) or codec.lexicon.piece(token).decode(errors="replace")


def listed_tokens(codec: Codec, tokens: Collection[int], most: int = 3) -> str:
    """The first few, each with its text and id."""
    return listed(sorted(tokens), most, lambda token: f"{text_of(codec, token)!r:.40} (id {token})")
