"""A GGUF file's tokens, with the kinds and the stop set that llama.cpp gives them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from enginecheck.loader.vocabulary import MODEL_KEY, PRE_KEY, TOKENS_KEY
from enginecheck.text.errors import TextError
from enginecheck.text.lexicon import CHANNEL_MARKS

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

_T = TypeVar("_T")
_DEFAULT_IDS = {"llama": {"bos": 1, "eos": 2}, "gpt2": {"bos": 11, "eos": 11}, "gemma4": {}}
_DEFAULT_IDS |= {"bert": {"bos": 101, "unknown": 100, "seperator": 102}, "t5": {"eos": 1, "unknown": 2}}

# llama.cpp knows these tokens by their text, whatever the metadata says of them.
_ENDINGS = (
    "<|eot_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|flush|> <|calls|> <end_of_turn> <|endoftext|> </s>"
    " <|eom_id|> <EOT> _<EOT> [EOT] [EOS] <|end_of_text|> <end_of_utterance> <eos> <turn|> <|tool_response>"
    " <｜end▁of▁sentence｜> [e~[ <|ifm|im_end|>"
)
_INFILL = {
    "fim_pre": "<|fim_prefix|> <fim-prefix> <fim_prefix> <｜fim▁begin｜> <PRE> ▁<PRE> <|code_prefix|> <|prefix|>",
    "fim_suf": "<|fim_suffix|> <fim-suffix> <fim_suffix> <｜fim▁hole｜> <SUF> ▁<SUF> <|code_suffix|> <|suffix|>",
    "fim_mid": "<|fim_middle|> <fim-middle> <fim_middle> <｜fim▁end｜> <MID> ▁<MID> <|code_middle|> <|middle|>",
    "fim_pad": "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]",
    "fim_rep": "<|fim_repo|> <|repo_name|> <fim-repo> <REPO> <reponame>",
    "fim_sep": "<|file_sep|>",
}
_OLD_ROLES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}
_STOP_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def array(metadata: Mapping[str, Any], key: str, kind: type[_T], at_least: int = 0) -> list[_T] | None:
    """An array of the metadata, or None if the key is absent."""
    value = metadata.get(key)
    if value is None:
        return None
    items = list(value) if isinstance(value, Sequence) and not isinstance(value, str) else None
    # A GGUF array has one element type. Scores may be stored as integers.
    if items is None or (items and not isinstance(items[0], (int, float) if kind is float else kind)):
        raise TextError(f"{key} is not an array of {kind.__name__}")
    if len(items) < at_least:
        raise TextError(f"{key} has {len(items)} entries for {at_least} tokens")
    return items


def setting(metadata: Mapping[str, Any], key: str, default: _T) -> _T:
    """A single value of the metadata, which must be of the default's type."""
    value = metadata.get(key, default)
    if not isinstance(value, type(default)):
        raise TextError(f"{key} is not a {type(default).__name__}")
    return value


class Tokens:
    """The token list, and what is special in it."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        texts = array(metadata, TOKENS_KEY, str)
        if not texts:
            raise TextError(f"{TOKENS_KEY} is empty")
        self.texts = [text or f"[EMPTY_{token}]" for token, text in enumerate(texts)] if "" in texts else texts
        self.ids = dict(zip(self.texts, range(len(texts)), strict=True))
        kinds = array(metadata, "tokenizer.ggml.token_type", int, len(texts))
        self.kinds = kinds[: len(texts)] if kinds else [NORMAL] * len(texts)
        self.roles = self._roles(metadata)
        self.stop_ids = self._stop_ids()
        self.added = {
            token: self.texts[token] for token, kind in enumerate(self.kinds) if UNKNOWN <= kind <= USER_DEFINED
        }
        self._longest_first = sorted(self.added, key=lambda token: -len(self.texts[token].encode(errors="replace")))
        self._eats_before, self._eats_after = self._stripping_tokens(metadata)

    def partition(self, text: str) -> list[str | int]:
        """The text as added tokens and the stretches between them. The longest token is looked for first."""
        parts: list[str | int] = [text] if text else []
        for token in self._longest_first:
            if self.texts[token] in text:
                parts = [
                    each for part in parts for each in (self._cut(part, token) if isinstance(part, str) else [part])
                ]
        return parts

    def _cut(self, text: str, token: int) -> list[str | int]:
        first, *rest = text.split(self.texts[token])
        parts: list[str | int] = []
        for following in rest:
            parts += [first.rstrip(" \t\n\v\f\r") if token in self._eats_before else first, token]
            first = following.lstrip(" \t\n\v\f\r") if token in self._eats_after else following
        return [part for part in (*parts, first) if part != ""]

    def _known(self, names: str) -> list[int]:
        return [self.ids[name] for name in names.split() if name in self.ids]

    def _roles(self, metadata: Mapping[str, Any]) -> dict[str, int]:
        roles = {}
        for role in ("bos", "eos", "eot", "eom", "unknown", "padding", "seperator", "mask", *_INFILL):
            given = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in (_OLD_ROLES.get(role, role), role)]
            choices = (*given, _DEFAULT_IDS[metadata[MODEL_KEY]].get(role))
            if valid := [token for token in choices if type(token) is int and 0 <= token < len(self.texts)]:
                roles[role] = valid[0]
            elif known := self._known(_INFILL.get(role, "")):
                roles[role] = known[0]
                self.kinds[known[0]] = CONTROL
        return roles

    def _stop_ids(self) -> frozenset[int]:
        stops = set(self._known(_ENDINGS))
        for token in stops:
            self.kinds[token] = CONTROL
        for token in self._known(" ".join(CHANNEL_MARKS)):
            self.kinds[token] = USER_DEFINED
        stops |= {self.roles[role] for role in _STOP_ROLES if role in self.roles}
        names = {self.texts[token] for token in stops}
        # Where other tokens end the answer, <|end|> only ends one message of it, and </s> is an HTML tag.
        if "<|end|>" in names and names & {"<|call|>", "<|calls|>"} and names & {"<|return|>", "<|flush|>"}:
            stops.remove(self.ids["<|end|>"])
            self.kinds[self.ids["<|end|>"]] = USER_DEFINED
        if "</s>" in names and (names & {"<|tool_response>", "<|plamo:eos|>"} or '<rfl:parameter name="' in self.ids):
            stops.remove(self.ids["</s>"])
            self.kinds[self.ids["</s>"]] = NORMAL
        return frozenset(stops)

    def _stripping_tokens(self, metadata: Mapping[str, Any]) -> tuple[set[int], set[int]]:
        """Tokens with lstrip and with rstrip, which absorb the white space beside them. GGUF has no key for this."""
        name = str(metadata.get("general.name", "")).lower()
        if metadata.get(PRE_KEY) in ("jina-v2-de", "jina-v2-es", "jina-v2-code"):
            return set(self._known("<mask>")), set()
        if "phi-3" in name or "phi3" in name:
            return set(), set(self.added) - set(self._known("<unk> <s> <|endoftext|>"))
        return set(self._known("[MASK]") if "modern-bert" in name else ()), set()
