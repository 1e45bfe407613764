"""Whether two checkpoints turn text into the same tokens, and stop at the same ones."""

from collections.abc import Callable, Collection, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import ABSENT, STOP_KEYS, SideFiles, declared_stops, obstacle
from enginecheck.refusals import Findings
from enginecheck.refusals.comparison import Difference

if TYPE_CHECKING:
    from enginecheck.engine.text.codec import Codec

# Each has what one pre-tokenizer or another cuts differently: digits, contractions, runs of blanks, other scripts.
_PROBES = (
    "The committee's 12345 members DON'T agree; it costs $3.50, or 1,000,000 more.",
    "def area(r):\n\n    return 3.14159 * r**2  # getURL_v2\n\t\treturn x\r\n",
    "Größe naïve Привет мир 你好世界 こんにちは 안녕 مرحبا नमस्ते 🙂",
    "a  b   c -- ... !!! (nested [things]) https://example.org/a?b=c",
)
_CHATS = (
    [("user", "Which way?")],
    [("system", "Be brief."), ("user", "Which way?"), ("assistant", "North."), ("user", "How far?")],
)
_FILES = {
    "tokens": ("tokenizer.json", "tokenizer.ggml.tokens"),
    "cutting": ("tokenizer.json", "tokenizer.ggml.pre"),
    "special": ("tokenizer_config.json", "tokenizer.ggml.add_bos_token"),
    "template": ("chat_template", "tokenizer.chat_template"),
}


class Text(NamedTuple):
    """A checkpoint's tokenizer, or why it has none, and the stop tokens that it names."""

    codec: "Codec | None"
    fault: str | None  # of a tokenizer that is there and cannot be used
    gguf: bool
    declared: dict[int, str]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Text":
        from enginecheck.engine.text.codec import Codec
        from enginecheck.engine.text.errors import TextError

        found, codec, fault = obstacle(checkpoint), None, None
        try:
            codec = None if found and found.code == ABSENT else Codec(checkpoint)
        except TextError as error:
            fault = str(error)
        return cls(
            codec, fault, checkpoint.container == "gguf", declared_stops(checkpoint, SideFiles(checkpoint.folder))
        )

    @property
    def stops(self) -> Collection[int]:
        """Those that end generation."""
        return self.codec.stop_ids if self.codec else self.declared


def compare_text(a: Text, b: Text, findings: Findings) -> list[Difference]:
    """The differences. Tokens that only B has, after A's last, have the code "diff.added-tokens"."""

    def differ(code: str, what: str, first: object, second: object, kind: str) -> Difference:
        keys = tuple(dict.fromkeys(_FILES[kind][side.gguf] for side in (a, b)))
        return Difference(f"diff.{code}", what, str(first)[:200], str(second)[:200], keys=keys)

    found = list(_stops(a, b, findings)) if (a.codec and b.codec) or a.gguf == b.gguf else []
    if not (a.codec and b.codec):
        states = ["usable" if side.codec else side.fault or "none" for side in (a, b)]
        # Bare weights say nothing of the tokenizer that their conversion was given. Other than that, one was lost.
        bare = a.gguf != b.gguf and any(not (side.gguf or side.codec or side.fault) for side in (a, b))
        lost_one = (a.codec or b.codec) and not bare
        return found + ([differ("tokenizer", "tokenizer", *states, "tokens")] if lost_one else [])
    first, second = a.codec.lexicon, b.codec.lexicon
    changed, added = [], []
    for token in range(max(first.size, second.size)):
        pieces = [_piece(side, token) for side in (a, b)]
        if pieces[0] != pieces[1]:
            (changed if pieces[0] else added).append(
                (token, *(repr(each.decode(errors="replace")) if each else "none" for each in pieces))
            )
    for code, tokens in (("vocabulary", changed), ("added-tokens", added)):
        if tokens:
            what = f"token {tokens[0][0]}" + (f" and {len(tokens) - 1:,} more" if tokens[1:] else "")
            found.append(differ(code, what, *tokens[0][1:], "tokens"))
    if not changed and (probe := next((text for text in _PROBES if first.encode(text) != second.encode(text)), None)):
        found.append(
            differ("tokenization", f"ids of {probe[:24]!r}…", first.encode(probe), second.encode(probe), "cutting")
        )
    if lost := [token for token, text in first.added.items() if first.encode(text) != second.encode(text)]:
        text = first.added[lost[0]]
        found.append(
            differ("special-tokens", f"ids of {text[:40]!r}", first.encode(text), second.encode(text), "tokens")
        )
    if (first.prefix, first.suffix) != (second.prefix, second.suffix):
        around = (f"{each.prefix} before and {each.suffix} after" for each in (first, second))
        found.append(differ("special-tokens", "ids added around a text", *around, "special"))
    for role in ("bos_token", "eos_token") if a.gguf == b.gguf else ():
        if first.names.get(role) != second.names.get(role):
            found.append(differ("special-tokens", role, first.names.get(role), second.names.get(role), "special"))
    return found + list(_templates(a.codec, b.codec, differ))


def _piece(side: Text, token: int) -> bytes:
    """Conversion to GGUF names the embedding's spare rows, which are no tokens."""
    lexicon = side.codec.lexicon if side.codec else None
    if not lexicon or token >= lexicon.size:
        return b""
    piece = lexicon.added[token].encode(errors="replace") if token in lexicon.added else lexicon.piece(token)
    return b"" if side.gguf and piece == b"[PAD%d]" % token else piece.replace("▁".encode(), b" ")


def _stops(a: Text, b: Text, findings: Findings) -> Iterator[Difference]:
    only = [sorted(set(one.stops) - set(other.stops)) for one, other in ((a, b), (b, a))]
    for side, other, tokens in ((a, b, only[0]), (b, a, only[1])):
        # llama.cpp also stops at some tokens by their names, which no conversion can turn off.
        if side.gguf and not other.gguf and (by_name := [token for token in tokens if token not in side.declared]):
            findings.note("diff.stops-by-name", f"llama.cpp also stops at {by_name}, by the tokens' names")
            tokens[:] = [token for token in tokens if token not in by_name]
    if only[0] or only[1]:
        keys = [side.declared[token] for side in (a, b) for token in (*only[0], *only[1]) if token in side.declared]
        keys += [STOP_KEYS[0] if side.gguf else "eos_token_id" for side in (a, b)]
        sets = (str(sorted(side.stops)) for side in (a, b))
        yield Difference("diff.stop-tokens", "stop tokens", *sets, keys=tuple(dict.fromkeys(keys)))


def _templates(a: "Codec", b: "Codec", differ: Callable[..., Difference]) -> Iterator[Difference]:
    """The same source may write other text too, since it reads the special tokens' names."""
    from enginecheck.engine.text.errors import TextError

    def render(codec: "Codec", chat: list[tuple[str, str]]) -> str | None:
        try:
            return codec.render([{"role": role, "content": content} for role, content in chat])
        except TextError:
            return None

    sources = [codec.chat_template and codec.chat_template.removesuffix("\n") for codec in (a, b)]
    written = ([render(codec, chat) for codec in (a, b)] for chat in _CHATS if all(sources))
    pair = next((each for each in (*written, sources) if each[0] != each[1]), None)
    if pair and None in pair:
        states = (
            "none" if not source else "fails" if each is None else "there"
            for source, each in zip(sources, pair, strict=True)
        )
        yield differ("chat-template", "chat template", *states, "template")
    elif pair:
        agreeing = takewhile(lambda letters: letters[0] == letters[1], zip(*map(str, pair), strict=False))
        start = max(len(list(agreeing)) - 20, 0)
        what = "chat template" if pair is sources else "text that the chat template writes"
        yield differ("chat-template", what, *(repr(str(each)[start : start + 70]) for each in pair), "template")
