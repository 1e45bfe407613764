"""The data in a family's declaration, which the Builder and the Config go by.

Blocks ask for config keys and tensors by the names that Llama has in transformers. The tables here say what a family
or its GGUF spelling calls them instead.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from enginecheck.program.task import GENERATE, Task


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
    unbiased: Collection[str] = ()  # those of Q, K and V whose bias llama.cpp does not load
    head: Literal["optional", "required", "tied"] = "optional"
    permuted: bool = False  # conversion reorders the rows of Q and K, so that rope pairs are adjacent
    separate_qkv: bool = False  # llama.cpp does not load Q, K and V as one tensor
    partial_rope: bool = False  # rope.dimension_count may be less than a head
    # The stored divisors that count: rope_freqs, or the "long" rope_factors_*. "either" takes those under LongRoPE.
    rope_factors: Literal["either", "freqs", "long"] | None = None
    fused_banks: bool = False  # llama.cpp also takes the experts' gate and up as one tensor
    unscaled: tuple[str, ...] = ()  # starts of the roles whose stored scale llama.cpp loads and does not apply
    counts: Collection[str] = ()  # keys with whole numbers that llama.cpp loads even where no layer uses them
    draft_blocks: bool = False  # llama.cpp skips the tensors of the last `nextn_predict_layers` blocks


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Conventions:
    """A family's keys and tensors. `defaults` has each key that it reads, with the value that its absence means."""

    defaults: Mapping[str, Any]
    task: Task = GENERATE  # `forward` may change the builder's, by the head that it finds
    inert: Collection[str] = ()  # keys of its config class that do not change the logits
    keys: Mapping[str, str] = field(default_factory=dict)  # what its config calls a key that blocks ask for
    classes: Collection[str] = ()  # how its class names start, where that is not the `model_type`
    aliases: Mapping[str, str] = field(default_factory=dict)  # its `attribute_map`: either name sets the second
    norms: Norms = Norms()
    names: Mapping[str, str] = field(default_factory=dict)  # what it calls a tensor, a module, or "layers"
    # As `names`, where transformers renames a published name to the role on loading, so that either may be stored.
    renamed: Mapping[str, str] = field(default_factory=dict)
    bodies: tuple[str, ...] = ("model.", "")  # the prefixes that all but the head may be stored under
    heads: tuple[str, ...] = ("lm_head",)
    # Further ones, which only the class with a head loads. None is the rule in `names.with_head`.
    more_bodies: tuple[str, ...] | None = None
    more_heads: tuple[str, ...] | None = None
    transposed: bool = False  # the layers' matrices are stored [in, out]
    inert_tensors: Collection[str] = ()  # patterns of whole names
    left_out: Mapping[str, str] = field(default_factory=dict)  # patterns of names' starts, and what that part is
    gguf: Gguf | None = None
    multimodal: bool = False  # the declared class is a Wrapper's whole one, with the towers
    tower: str | None = None  # as in Wrapper
