"""The kinds of reason for which a target does not compute a checkpoint.

A kind that adds no field inherits its dataclass methods, since generating them again slows every start of the command.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, ClassVar, Self

from enginecheck.refusals.catalogue import catalogue
from enginecheck.refusals.remedies import filled, sentences
from enginecheck.refusals.sizes import in_bytes


@dataclass(frozen=True)
class Refusal:
    """One reason. Two refusals are equal when their kind and its own fields are.

    `code` is stable and documented, `key` is the config key or tensor that shows the need, and `detail` says what the
    kind's own fields cannot, such as how many knock-on faults were folded into this one.

    `advice` replaces the remedy that the catalogue has for the code. `placeholders` has values for either.
    `layers` are those of a refusal that stands for several, and whose kind has no `layer`.
    """

    default_code: ClassVar[str] = ""

    code: str = field(default="", kw_only=True, compare=False)
    key: str | None = field(default=None, kw_only=True, compare=False)
    detail: str = field(default="", kw_only=True, compare=False)
    advice: str = field(default="", kw_only=True, compare=False, repr=False)
    placeholders: Mapping[str, object] = field(default_factory=dict, kw_only=True, compare=False, repr=False)
    layers: tuple[int, ...] = field(default=(), kw_only=True, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.code:
            object.__setattr__(self, "code", self.default_code)
        if self.key is None:
            object.__setattr__(self, "key", getattr(self, "tensor", None))

    @property
    def kind(self) -> str:
        """The name of the class."""
        return type(self).__name__

    @property
    def cause(self) -> str:
        """Whose it is: "checkpoint" (it is broken), "target" (the engine lacks it) or "unknown" (we cannot tell)."""
        entry = catalogue().get(self.code)
        return (entry and entry.cause) or "unknown"

    @property
    def remedy(self) -> str:
        """What the user can do about it."""
        own = {"KEY": self.key, "TENSOR": getattr(self, "tensor", None), "N": getattr(self, "has", None)}
        return filled(self._template, {**own, **self.placeholders})

    @property
    def _template(self) -> str:
        entry = catalogue().get(self.code)
        return self.advice or (entry.remedy if entry else "")

    def without_advice(self, tried: Callable[[str], bool]) -> Self:
        """The refusal, without the sentences of its remedy that were `tried` and did not help."""
        kept = [sentence for sentence in sentences(self._template) if not tried(sentence)]
        return replace(self, advice=" ".join(kept) or "No rewrite mends this; use an engine that computes it.")

    @property
    def message(self) -> str:
        """The need in words, without the kind, the layer and the key."""
        return ": ".join(part for part in (self._subject(), self.detail) if part) + self.in_layers

    @property
    def in_layers(self) -> str:
        """The end of `message` that lists `layers`, for a format that has no other place for them."""
        numbers = ", ".join(map(str, self.layers[:6])) + ", …" * (len(self.layers) > 6)
        return f"; in layer{'s' * (len(self.layers) > 1)} {numbers}" if self.layers else ""

    def _subject(self) -> str:
        return ""

    def with_placeholders(self, **values: object) -> Self:
        """The refusal, with these values in its remedy."""
        return replace(self, placeholders={**self.placeholders, **values})

    def to_dict(self) -> dict[str, Any]:
        """The refusal as JSON holds it."""
        values = ((each.name, getattr(self, each.name)) for each in fields(self) if each.repr)
        own = {name: list(value) if isinstance(value, tuple) else value for name, value in values}
        own |= {"layers": list(self.layers)} if self.layers else {}
        return {"kind": self.kind, **own, "message": self.message, "cause": self.cause, "remedy": self.remedy}

    def __str__(self) -> str:
        layer = getattr(self, "layer", None)
        where = "" if layer is None else f" in layer {layer}"
        shown_by = f" ({self.key})" if self.key and self.key not in self.message else ""
        return f"{self.kind}{where}: {self.message}{shown_by}"


@dataclass(frozen=True)
class _InLayer(Refusal):
    """`layer` is None for what lies outside the layers, such as the final norm."""

    layer: int | None
    what: str

    def _subject(self) -> str:
        return self.what


@dataclass(frozen=True)
class _OfTensor(Refusal):
    """`tensor` is the name as it is stored."""

    tensor: str

    def _subject(self) -> str:
        return self.tensor


class Mixer(_InLayer):
    """A token mixer that the target has no unit for."""

    default_code = "mixer.unknown"


class Ffn(_InLayer):
    """A feed-forward block that the target has no unit for."""

    default_code = "ffn.unknown"


class Norm(_InLayer):
    """A norm, or a place for one, that the target does not apply."""

    default_code = "norm.unknown"


class Attention(_InLayer):
    """A variant that the target's attention unit does not compute."""

    default_code = "attention.unknown"


class EmbeddingScale(Refusal):
    """A scaled token embedding."""

    default_code = "embedding.scale"

    @property
    def message(self) -> str:
        return self.detail or "a scaled token embedding"


class LogitSoftcap(Refusal):
    """Soft-capped logits."""

    default_code = "head.softcap"

    @property
    def message(self) -> str:
        return self.detail or "soft-capped logits"


class MissingTensor(_OfTensor):
    """A tensor that the program reads and the checkpoint lacks."""

    default_code = "tensor.missing"


@dataclass(frozen=True)
class Format(_OfTensor):
    """A storage format that no unit of the target reads."""

    default_code = "tensor.format"

    format: str

    def _subject(self) -> str:
        return f"{self.tensor} is stored as {self.format}"


@dataclass(frozen=True)
class Program(Refusal):
    """A program that cannot be built or lowered."""

    default_code = "program.unknown"

    why: str

    def _subject(self) -> str:
        return self.why


@dataclass(frozen=True)
class Shape(_OfTensor):
    """A tensor of another shape than the program reads. Shapes are row-major, outermost axis first, in GGUF too."""

    default_code = "tensor.shape"

    expected: tuple[int, ...]
    found: tuple[int, ...]

    def _subject(self) -> str:
        return f"{self.tensor} is {list(self.found)}, not {list(self.expected)}"


class UnreadTensor(_OfTensor):
    """A tensor that nothing reads: a term that the engine would leave out."""

    default_code = "tensor.unread"


@dataclass(frozen=True)
class Values(_OfTensor):
    """Weights that are not finite."""

    default_code = "tensor.values"

    what: str

    def _subject(self) -> str:
        return f"{self.tensor} holds {self.what}"


@dataclass(frozen=True)
class Limit(Refusal):
    """More of something than the target holds. `has` is the target's figure and `needs` the checkpoint's."""

    default_code = "limit.exceeded"

    what: str
    has: int
    needs: int

    def _subject(self) -> str:
        if self.code == "limit.multiple":
            return f"{self.what}: {self.needs:,} is no multiple of {self.has:,}"
        if self.code == "limit.memory":
            return f"{self.what}: needs {in_bytes(self.needs)}, and the limit is {in_bytes(self.has)}"
        return f"{self.what}: needs {self.needs:,}, and the limit is {self.has:,}"


KINDS: dict[str, type[Refusal]] = {
    kind.__name__: kind
    for kind in (
        *(Program, Mixer, Ffn, Norm, Attention, EmbeddingScale, LogitSoftcap),
        *(MissingTensor, Shape, UnreadTensor, Format, Values, Limit),
    )
}
