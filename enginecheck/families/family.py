"""How a family is declared."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from enginecheck.families.builder import Builder
from enginecheck.families.conventions import Conventions, Gguf, Norms
from enginecheck.program import TracedTensor
from enginecheck.program.task import Task

__all__ = ["LANGUAGE_MODEL", "Architecture", "Family", "Gguf", "Norms", "Wrapper"]

LANGUAGE_MODEL = (
    "model.language_model.",
    "language_model.",
    "model.language_model.model.",
    "language_model.model.model.",
)
"""The prefixes under which most multimodal classes load their text model."""


@dataclass(frozen=True, eq=False, repr=False)
class Family(Conventions):
    """One `model_type`: its forward pass, and by keyword its `Conventions`."""

    forward: Callable[[Builder], TracedTensor]
    redirect: Callable[[Mapping[str, Any]], str | None] | None = None  # the `model_type` that a config really loads as
    pretraining: Task | None = None  # of an encoder, what the first output of its class ForPreTraining is for
    classifies: bool = False  # of an encoder-decoder, that `forward` knows its class ForSequenceClassification
    encoder_alone: bool = False  # of one, that its encoder has a class of its own, which sentence-transformers uses
    # The keys that it reads, where they are not config.json's top level, and the prefix to name them with.
    section: Callable[[Mapping[str, Any]], tuple[Mapping[str, Any], str]] | None = None
    # Further streams by name, such as an encoder. Each is traced by itself, from the same config and tensors.
    parts: "Mapping[str, Family]" = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class Wrapper:
    """A multimodal `model_type`: a text model under `text_config`, whose account leaves its towers out.

    The names and `outer` keys are those of its whole class. If `architectures` names the text model's class, the text
    model's own apply.
    """

    text: str  # its `model_type`
    bodies: tuple[str, ...]
    heads: tuple[str, ...]
    left_out: Mapping[str, str]
    more_bodies: tuple[str, ...] = ()  # as in Family
    more_heads: tuple[str, ...] = ("model.lm_head",)
    others: Collection[str] = ()  # other types that `text_config.model_type` may choose
    outer: Mapping[str, Any] = field(default_factory=dict)  # keys that are read outside `text_config`, with defaults
    fixed: Mapping[str, Any] = field(default_factory=dict)  # keys that the wrapper ignores, with the value it acts on
    inert: Collection[str] = ()
    classes: Collection[str] = ()
    own: Family | None = None  # the text model, where it is no causal LM by itself and so has no file
    tower: str | None = None  # the module in `towers/` that has its vision tower
    flat: bool = False  # with no `text_config`, the text model's keys are at the top level
    once_flat: bool = False  # transformers 5 no longer reads a `flat` config, and cannot run what it builds
    needs_text_config: bool = False  # with none, the wrapper makes one from other defaults than the text model's
    tied_inside: bool = False  # the inner `tie_word_embeddings` ties the head as well as the outer one
    auto_is_text: bool = False  # with no `architectures`, AutoModelForCausalLM builds the text model's class
    finds_text_config: bool = False  # the text model's class reads `text_config` whatever its `model_type` says
    adapt: Callable[[Family], Family] | None = None  # how the whole class changes its text model


class Architecture(NamedTuple):
    """One GGUF `general.architecture`, which is traced as its `model_type`'s family unless it has one of its own."""

    name: str
    model_type: str
    # Those of `spelling.SOMETIMES_READ` that llama.cpp reads, beside the epsilon of the family's norm.
    reads: Collection[str] = ()
    family: Family | None = None  # where llama.cpp has another forward pass, or the `model_type` two architectures
