"""The input of an encoder: one text or a pair, with the tokenizer's special tokens and token types."""

from typing import NamedTuple

from enginecheck.text.codec import Codec
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import Spans


class PairTokens(NamedTuple):
    """`last` is where the last text's own tokens lie. If asked for, `spans` has their places in that text."""

    ids: list[int]
    types: list[int]
    last: slice = slice(0)
    spans: Spans = ()


def tokenize(
    codec: Codec, text: str, second: str | None, limit: int, cut: bool = False, spans: bool = False
) -> PairTokens:
    """More than `limit` tokens are an error, unless they are to be `cut` from the longer text first."""
    lexicon, texts = codec.lexicon, [text] if second is None else [text, second]
    layout = lexicon.layout(len(texts))
    room = limit - sum(token >= 0 for token, _ in layout)
    if cut:
        parts = [codec.encode_part(each, limit) for each in texts]
        kept = _shares([len(part) for part in parts], max(room, 0))
        parts = [part[len(part) - n :] if lexicon.cuts_left else part[:n] for part, n in zip(parts, kept, strict=True)]
    else:
        parts = [codec.encode(each, add_special=False, room=limit) for each in texts]
        if (count := sum(map(len, parts))) > room:
            raise TextError(f"the input has {count + limit - room:,} tokens, and the model takes {limit:,}")
    ids: list[int] = []
    types: list[int] = []
    last = slice(0)
    for token, kind in layout:
        new = [token] if token >= 0 else parts[-token - 1]
        last = slice(len(ids), len(ids) + len(new)) if token == -len(texts) else last
        ids += new
        types += [kind] * len(new)
    if spans and not lexicon.locate:
        raise TextError("this tokenizer does not tell where its tokens lie in a text; use `forward`")
    return PairTokens(ids, types, last, lexicon.locate(texts[-1]) if spans and lexicon.locate else ())


def _shares(lengths: list[int], room: int) -> list[int]:
    """The tokens that each text keeps. The shorter of a pair keeps up to half the room."""
    shorter = min(*lengths, room // 2) if len(lengths) == 2 else 0
    longer = min(max(lengths), room - shorter)
    return [shorter, longer] if len(lengths) == 2 and lengths[0] <= lengths[1] else [longer, shorter][: len(lengths)]


def chat_tokens(codec: Codec, system: str, text: str, limit: int) -> PairTokens:
    """A text as a user's message. Cut to `limit` tokens, it still ends as the template ends a message."""

    def encoded(content: str) -> list[int]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        return codec.encode_part(codec.render(messages[not system :], add_generation_prompt=False), limit)

    ids = encoded(text)
    if len(ids) > limit:
        one, other = encoded("0")[::-1], encoded("1 2 3 4")[::-1]
        shared = next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)
        ending = one[: min(shared, limit)][::-1]
        ids = ids[-limit:] if codec.lexicon.cuts_left else ids[: limit - len(ending)] + ending
    return PairTokens(ids, [0] * len(ids))
