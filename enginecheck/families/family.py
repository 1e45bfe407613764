"""How a family is declared.

Blocks ask for config keys and tensors by the names that Llama has in transformers. The tables here say what a family
or its GGUF spelling calls them instead.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE, Task

if TYPE_CHECKING:
    from enginecheck.families.builder import Builder

LANGUAGE_MODEL = (
    "model.language_model.",
    "language_model.",
    "model.language_model.model.",
    "language_model.model.model.",
)
"""The prefixes under which most multimodal classes load their text model."""


@dataclass(frozen=True, eq=False, repr=False)
class Norms:
    """The norm that a family uses unless it says otherwise."""

    kind: Literal["rms", "layer"] = "rms"
    eps: str | float = "rms_norm_eps"  # a config key, or the number
    plus_one: bool = False  # safetensors stores the gain minus one; conversion to GGUF adds it back
    bias: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Gguf:
    """A family as llama.cpp reads it. The tables add to those in `spelling.py`.

    A key with no GGUF name is a constant in llama.cpp: it has its value from `defaults`, or else the family's. A key
    with a GGUF name is required unless it is in `defaults`.
    """

    keys: Mapping[str, str | None] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    inert: Collection[str] = ()  # GGUF keys that converters write and llama.cpp does not act on for this architecture
    names: Mapping[str, str] = field(default_factory=dict)
    optional_biases: Collection[str] = ()  # projections whose bias counts if it is stored, beside Q, K and V
    head: Literal["optional", "required", "tied"] = "optional"
    permuted: bool = False  # conversion reorders the rows of Q and K, so that rope pairs are adjacent
    partial_rope: bool = False  # rope.dimension_count may be less than a head
    # The stored divisors that count. "long" is rope_factors_*; "either" is those under LongRoPE, and else rope_freqs.
    rope_factors: Literal["either", "long"] | None = None
    draft_blocks: bool = False  # llama.cpp skips the tensors of the last `nextn_predict_layers` blocks


@dataclass(frozen=True, eq=False, repr=False)
class Family:
    """One `model_type`. `defaults` has each key that `forward` reads, with the value that its absence means."""

    forward: "Callable[[Builder], TracedTensor]"
    defaults: Mapping[str, Any]
    task: Task = GENERATE  # `forward` may change the builder's, by the head that it finds
    inert: Collection[str] = ()  # keys of its config class that do not change the logits
    keys: Mapping[str, str] = field(default_factory=dict)  # what its config calls a key that blocks ask for
    aliases: Mapping[str, str] = field(default_factory=dict)  # its `attribute_map`: either name sets the second
    norms: Norms = Norms()
    names: Mapping[str, str] = field(default_factory=dict)  # what it calls a tensor, a module, or "layers"
    bodies: tuple[str, ...] = ("model.", "")  # the prefixes that all but the head may be stored under
    heads: tuple[str, ...] = ("lm_head",)
    # Further ones, which only the class with a head loads. None is the rule in `names.with_head`.
    more_bodies: tuple[str, ...] | None = None
    more_heads: tuple[str, ...] | None = None
    transposed: bool = False  # the layers' matrices are stored [in, out]
    inert_tensors: Collection[str] = ()  # patterns of whole names
    left_out: Mapping[str, str] = field(default_factory=dict)  # patterns of names' starts, and what that part is
    classes: Collection[str] = ()  # how its class names start, where that is not the `model_type`
    redirect: Callable[[Mapping[str, Any]], str | None] | None = None  # the `model_type` that a config really loads as
    # The keys that it reads, where they are not config.json's top level, and the prefix to name them with.
    section: Callable[[Mapping[str, Any]], tuple[Mapping[str, Any], str]] | None = None
    gguf: Gguf | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Wrapper:
    """A multimodal `model_type`, of which the engine computes the text model under `text_config`.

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
    flat: bool = False  # with no `text_config`, the text model's keys are at the top level
    tied_inside: bool = False  # the inner `tie_word_embeddings` ties the head as well as the outer one
    auto_is_text: bool = False  # with no `architectures`, AutoModelForCausalLM builds the text model's class
    finds_text_config: bool = False  # the text model's class reads `text_config` whatever its `model_type` says
