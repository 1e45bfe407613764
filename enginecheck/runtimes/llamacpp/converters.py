"""The conversion of each class in `architectures`, from the files in `architectures/`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from enginecheck.examine.examined import Examined
from enginecheck.families.registry import GGUF_FAMILIES
from enginecheck.runtimes.llamacpp.converted_header import Header, default_keys
from enginecheck.runtimes.llamacpp.converted_tensors import Reshape
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.loading import module_of
from enginecheck.runtimes.llamacpp.pinned import converted_to

Vocabulary = Literal["bpe", "sentencepiece", "either", "byte-fallback", "llama", "own-code", "xlm-roberta"]


class Converter(NamedTuple):
    """One class's conversion. `reshape` changes the tensors of a layer, or those outside the layers."""

    architecture: str
    keys: Callable[[Header, ConverterConfig], None] = default_keys
    reshape: tuple[Reshape, ...] = ()
    bare: bool = False  # it also knows the tensors without a prefix such as "model."
    drops_drafts: bool = False  # it leaves out the layers beyond the config's number
    skips: str | None = None  # a pattern for the starts of further names that it leaves out
    # "bpe" goes through transformers, and pads. "sentencepiece" needs tokenizer.model, and "either" prefers it.
    # "byte-fallback" needs such a tokenizer.json, and does not pad. "llama" tries tokenizer.model, that, then "bpe".
    # "own-code" needs the tokenizer class that the publisher ships with the model.
    # "xlm-roberta" takes a Unigram model, from SentencePiece's file or from tokenizer.json.
    vocabulary: Vocabulary = "bpe"
    tokenizer_type: str | None = None  # the only `model.type` of tokenizer.json that its vocabulary is written for
    padding: int = 1  # it lists a multiple of so many tokens, and leaves the embedding as it is
    named_tokens: tuple[str, ...] = ()  # the added tokens that it looks up by their text
    any_pad: bool = False  # it leaves out a negative pad_token_id, at which the others stop
    tasks: frozenset[str] = frozenset(("generate",))  # those of a source for which its conversion is predicted
    rename: Callable[[str, ConverterConfig], str | None] = lambda name, _: name  # None leaves a tensor out
    needs_bos: bool = False  # it asserts that the tokenizer was loaded with `add_bos_token`
    # For a class that takes only the publisher's own names and formats: the check that replaces the usual ones.
    require_release: Callable[[Examined, ConverterConfig], None] | None = None
    choose: "Callable[[ConverterConfig], Converter | None] | None" = None  # the one that a config gets in its place

    def chosen(self, config: ConverterConfig) -> "Converter":
        """The conversion of this config."""
        return (self.choose(config) if self.choose else None) or self


def for_classes(converter: Converter, causal: str = "", wrappers: str = "", others: str = "") -> dict[str, Converter]:
    """The same conversion for several classes: the starts of two kinds of name, and whole names."""
    names = [f"{name}ForCausalLM" for name in causal.split()]
    names += [f"{name}ForConditionalGeneration" for name in wrappers.split()]
    return dict.fromkeys((*names, *others.split()), converter)


def _declared(architecture: str) -> Mapping[str, Converter]:
    return getattr(module_of(architecture), "CONVERTERS", {})


class _Converters(Mapping[str, Converter]):
    """A look-up imports one file: that of the architecture under which `pinned.toml` has the class."""

    def __getitem__(self, name: str) -> Converter:
        return _declared(converted_to(name))[name]

    def __iter__(self) -> Iterator[str]:
        return (name for architecture in GGUF_FAMILIES for name in _declared(architecture))

    def __len__(self) -> int:
        return sum(1 for _ in self)


CONVERTERS: Mapping[str, Converter] = _Converters()
