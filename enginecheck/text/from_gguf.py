"""The tokenizer that llama.cpp builds from a GGUF file's metadata."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from enginecheck.loader.vocabulary import MODEL_KEY, PRE_KEY, PRE_TOKENIZERS
from enginecheck.text.errors import TextError
from enginecheck.text.gguf_tokens import BYTE, CONTROL, NORMAL, UNKNOWN, Tokens, array, setting
from enginecheck.text.lexicon import SPACE, Lexicon, from_letters, single_byte, to_letters
from enginecheck.text.merging import merge
from enginecheck.text.splits import SPLITS

if TYPE_CHECKING:
    from enginecheck.text.gguf_encoders import EncoderModel

_SEPARATED = ("jina-v1-en", "jina-v2-code", "roberta-bpe")
_TEMPLATE_NAMES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


class _SentencePiece:
    def __init__(self, metadata: Mapping[str, Any], tokens: Tokens) -> None:
        size = len(tokens.texts)
        self._ids = tokens.ids
        self._scores = array(metadata, "tokenizer.ggml.scores", float, size) or [0.0] * size
        self.pads_start = setting(metadata, "tokenizer.ggml.add_space_prefix", True)
        self.add_bos = setting(metadata, "tokenizer.ggml.add_bos_token", True)
        self.raw = True

    def encode(self, text: str, first: bool) -> list[int]:
        ids = []
        for part in merge((" " * self.pads_start + text).replace(" ", SPACE), self._rank):
            ids += [self._ids[part]] if part in self._ids else [self._byte(byte, part) for byte in part.encode()]
        return ids

    def _rank(self, left: str, right: str) -> float | None:
        token = self._ids.get(left + right)
        return None if token is None else -self._scores[token]

    def _byte(self, byte: int, part: str) -> int:
        token = self._ids.get(f"<0x{byte:02X}>")
        if token is None:
            raise TextError(f"the vocabulary has no token for {part!r}, nor for its bytes")
        return token


class _Bpe:
    def __init__(self, metadata: Mapping[str, Any], tokens: Tokens) -> None:
        from tokenizers import Regex, pre_tokenizers

        self._kind = PRE_TOKENIZERS["gemma4" if metadata[MODEL_KEY] == "gemma4" else metadata[PRE_KEY]]
        self._ids = tokens.ids
        merges = array(metadata, "tokenizer.ggml.merges", str) or []
        # Backwards, so that a merge that is listed twice keeps its first rank.
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in SPLITS[self._kind.split]]
        self._splitter = pre_tokenizers.Sequence(splits)
        scheme = setting(metadata, "tokenizer.ggml.metaspace.prepend_scheme", "never")
        if scheme not in ("never", "first"):
            raise TextError(f"tokenizer.ggml.metaspace.prepend_scheme is {scheme!r:.60}, which BPE does not support")
        self.pads_start = scheme == "first"
        add_bos = setting(metadata, "tokenizer.ggml.add_bos_token", self._kind.add_bos)
        self.add_bos = add_bos or self._kind.split == "gemma4"
        self.raw = self._kind.raw

    def encode(self, text: str, first: bool) -> list[int]:
        if self.raw:
            text = text.replace(" ", SPACE)
        if first and self.pads_start and not text.startswith(SPACE):
            text = SPACE + text
        words = [word for word, _ in self._splitter.pre_tokenize_str(text)]
        known = {word: self._word(word if self.raw else to_letters(word)) for word in set(words)}
        return [token for word in words for token in known[word]]

    def _word(self, word: str) -> list[int]:
        if word in self._ids and (self._kind.whole_words or (self._kind.split == "gemma4" and word[0] == "\n")):
            return [self._ids[word]]
        names = []
        for part in merge(word, lambda left, right: self._ranks.get(f"{left} {right}")):
            if part in self._ids:
                names.append(part)
            elif self.raw:
                names += [f"<0x{byte:02X}>" for byte in part.encode()]
            else:
                names += filter(str.isascii, part)
        # Some vocabularies lack a few bytes, and their models were trained with those dropped.
        return [self._ids[name] for name in names if name in self._ids]


def read_gguf(metadata: Mapping[str, Any]) -> Lexicon:
    """The tokenizer in metadata for which `obstacle` found nothing."""
    tokens = Tokens(metadata)
    name = metadata[MODEL_KEY]
    model: _SentencePiece | _Bpe | EncoderModel
    if name in ("bert", "t5"):
        from enginecheck.text import gguf_encoders

        model = gguf_encoders.EncoderModel(metadata, tokens)
    else:
        model = _SentencePiece(metadata, tokens) if name == "llama" else _Bpe(metadata, tokens)

    def encode(text: str) -> list[int]:
        ids = []
        for place, part in enumerate(tokens.partition(text)):
            ids += model.encode(part, place == 0) if isinstance(part, str) else [part]
        return ids

    def piece(token: int) -> bytes:
        if token >= len(tokens.texts):
            return b""
        text, kind = tokens.texts[token], tokens.kinds[token]
        if kind == NORMAL:
            return text.replace(SPACE, " ").encode(errors="replace") if model.raw else from_letters(text)
        if kind == BYTE:
            return single_byte(text) or b""
        return text.encode(errors="replace") if token in tokens.added else b""

    def added_if(wanted: bool, role: str) -> list[int]:
        if wanted and role not in tokens.roles:
            raise TextError(f"the tokenizer adds {role.upper()}, but tokenizer.ggml.{role}_token_id names no token")
        return [tokens.roles[role]] if wanted else []

    prefix, adds_eos = added_if(model.add_bos, "bos"), setting(metadata, "tokenizer.ggml.add_eos_token", name == "t5")
    suffix = added_if(True, "seperator") if name == "bert" else added_if(adds_eos, "eos")
    # A pair is joined as llama.cpp's server joins a query and a document.
    separates = setting(metadata, "tokenizer.ggml.add_sep_token", name == "bert" or metadata.get(PRE_KEY) in _SEPARATED)
    ending = added_if(adds_eos, "eos" if "eos" in tokens.roles else "seperator")
    separator = [tokens.roles["seperator"]] if separates and "seperator" in tokens.roles else []
    layouts = (*prefix, -1, *suffix), (*prefix, -1, *ending, *separator, -2, *ending)
    template, for_tools = metadata.get("tokenizer.chat_template"), metadata.get("tokenizer.chat_template.tool_use")
    return Lexicon(
        encode=encode,
        piece=piece,
        size=len(tokens.texts),
        added=tokens.added,
        control=frozenset(token for token in tokens.added if tokens.kinds[token] in (CONTROL, UNKNOWN)),
        prefix=prefix,
        suffix=suffix,
        layouts=[[(token, 0) for token in layout] for layout in layouts],
        pads_start=model.pads_start,
        stop_ids=tokens.stop_ids,
        names={
            name: tokens.texts[tokens.roles[role]] for role, name in _TEMPLATE_NAMES.items() if role in tokens.roles
        },
        template=template if isinstance(template, str) and template else None,
        template_fault=None if isinstance(template, str | None) else "tokenizer.chat_template is not a string",
        tool_template=for_tools if isinstance(for_tools, str) else None,
        tokens=lambda: tokens.ids,
    )
