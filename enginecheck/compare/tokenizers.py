"""Whether two checkpoints turn text into the same tokens, and stop at the same ones."""

from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from enginecheck.loader import Checkpoint
from enginecheck.loader.vocabulary import ABSENT, STOP_KEYS, SideFiles, declared_stops, obstacle
from enginecheck.refusals import Findings
from enginecheck.refusals.comparison import Difference
from enginecheck.refusals.words import and_more

if TYPE_CHECKING:
    from enginecheck.text.codec import Codec
    from enginecheck.text.lexicon import Lexicon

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
_NAMED = ("tool_use", "rag")  # the files of named templates that are looked for, since not every source can be listed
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
    named: dict[str, str]  # the chat templates beside the default one, such as `tool_use`

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Text":
        from enginecheck.text.codec import Codec
        from enginecheck.text.errors import TextError

        found, codec, fault = obstacle(checkpoint), None, None
        try:
            codec = None if found and found.code == ABSENT else Codec(checkpoint)
        except TextError as error:
            fault = str(error)
        files, gguf = SideFiles(checkpoint.folder), checkpoint.container == "gguf"
        return cls(codec, fault, gguf, declared_stops(checkpoint, files), _named_templates(checkpoint, files))

    @property
    def stops(self) -> Collection[int]:
        """Those that end generation."""
        return self.codec.stop_ids if self.codec else self.declared


def _named_templates(checkpoint: Checkpoint, files: SideFiles) -> dict[str, str]:
    found: dict[str, Any]
    if checkpoint.container == "gguf":
        metadata, start = checkpoint.config or {}, "tokenizer.chat_template."
        found = {key.removeprefix(start): metadata[key] for key in metadata if key.startswith(start)}
    else:
        listed = files.table("tokenizer_config.json").get("chat_template")
        entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        found = (
            listed if isinstance(listed, dict) else {str(each.get("name")): each.get("template") for each in entries}
        )
        for name in _NAMED:
            found[name] = files.text(f"additional_chat_templates/{name}.jinja") or found.get(name)
    return {name: str(source).removesuffix("\n") for name, source in found.items() if source and name != "default"}


class _Found(NamedTuple):
    code: str
    what: str
    sides: Iterable[object]
    kind: str  # a key of _FILES


def compare_text(a: Text, b: Text, findings: Findings, generate: bool = True) -> list[Difference]:
    """The differences. Tokens at ids that only B uses have the code "diff.added-tokens".

    Stop tokens count only for models that `generate`.
    """
    differences = list(_stops(a, b, findings)) if generate and ((a.codec and b.codec) or a.gguf == b.gguf) else []
    found: list[_Found] = []
    if a.codec and b.codec:
        found = [*_tokens(a, b, a.codec.lexicon, b.codec.lexicon), *_templates(a.codec, b.codec)]
        for name in sorted({*a.named, *b.named}):
            if (ours := a.named.get(name, "")) != (theirs := b.named.get(name, "")):
                found.append(
                    _Found("chat-template", f"chat template {name!r:.40}", first_difference(ours, theirs), "template")
                )
    elif a.codec or b.codec:
        # Bare weights say nothing of the tokenizer that their conversion was given. Other than that, one was lost.
        without = b if a.codec else a
        if without.gguf or without.fault or a.gguf == b.gguf:
            states = ["usable" if side.codec else side.fault or "none" for side in (a, b)]
            found = [_Found("tokenizer", "tokenizer", states, "tokens")]
    for code, what, sides, kind in found:
        first, second = (str(each)[:200] for each in sides)
        keys = tuple(dict.fromkeys(_FILES[kind][side.gguf] for side in (a, b)))
        differences.append(Difference(f"diff.{code}", what, first, second, keys=keys))
    return differences


def _tokens(a: Text, b: Text, first: "Lexicon", second: "Lexicon") -> Iterator[_Found]:
    unequal = [token for token in range(max(first.size, second.size)) if _piece(a, token) != _piece(b, token)]
    changed, added = ([token for token in unequal if bool(_piece(a, token)) == used] for used in (True, False))
    for code, tokens in (("vocabulary", changed), ("added-tokens", added)):
        if tokens:
            what = and_more(f"token {tokens[0]}", len(tokens) - 1)
            pieces = [_piece(side, tokens[0]).decode(errors="replace") for side in (a, b)]
            yield _Found(code, what, [repr(each) if each else "none" for each in pieces], "tokens")
    probes = (
        ("tokenization", () if changed else _PROBES, "cutting"),
        ("special-tokens", first.added.values(), "tokens"),
    )
    for code, texts, kind in probes:
        if text := next((text for text in texts if first.encode(text) != second.encode(text)), None):
            yield _Found(code, f"ids of {text[:30]!r}", (first.encode(text), second.encode(text)), kind)
    if (first.prefix, first.suffix) != (second.prefix, second.suffix):
        around = [f"{each.prefix} before and {each.suffix} after" for each in (first, second)]
        yield _Found("special-tokens", "ids added around a text", around, "special")
    for role in ("bos_token", "eos_token") if a.gguf == b.gguf else ():
        if first.names.get(role) != second.names.get(role):
            yield _Found("special-tokens", role, (first.names.get(role), second.names.get(role)), "special")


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
        first, second = (str(sorted(side.stops)) for side in (a, b))
        yield Difference("diff.stop-tokens", "stop tokens", first, second, keys=tuple(dict.fromkeys(keys)))


def _templates(a: "Codec", b: "Codec") -> Iterator[_Found]:
    """The same source may write other text too, since it reads the special tokens' names."""
    from enginecheck.text.errors import TextError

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
            "none" if not source else "fails" if each is None else "present"
            for source, each in zip(sources, pair, strict=True)
        )
        yield _Found("chat-template", "chat template", list(states), "template")
    elif pair:
        what = "chat template" if pair is sources else "text that the chat template writes"
        yield _Found("chat-template", what, first_difference(str(pair[0]), str(pair[1])), "template")


def first_difference(a: str, b: str) -> list[str]:
    """Each text around the first letter in which they differ."""
    agreeing = takewhile(lambda letters: letters[0] == letters[1], zip(a, b, strict=False))
    start = max(len(list(agreeing)) - 20, 0)
    return [repr(each[start : start + 70]) for each in (a, b)]
