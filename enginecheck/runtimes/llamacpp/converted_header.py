"""The header that conversion is predicted to write, and the keys that it writes for most families."""

import math
import struct
from typing import Any

from enginecheck.loader import Checkpoint
from enginecheck.runtimes.llamacpp.converter_config import CORRECT, ORIGINAL, ConverterConfig, Unconvertible

Shapes = dict[str, tuple[int, ...]]

_CODES = {"u32": "<I", "f32": "<f", "bool": "<?"}

# (GGUF key, its type, config keys): the first config key that is present gives the value.
KeyMapping = tuple[str, str, str]
SIZES: tuple[KeyMapping, ...] = (
    ("context_length", "u32", "max_position_embeddings n_ctx n_positions"),
    ("embedding_length", "u32", "hidden_size n_embd"),
    ("feed_forward_length", "u32", "prefix_dense_intermediate_size dense_intermediate_size intermediate_size"),
    ("attention.head_count", "u32", "num_attention_heads n_head"),
)
KV_HEADS: KeyMapping = ("attention.head_count_kv", "u32", "num_key_value_heads n_kv_heads")
RMS_EPS: KeyMapping = ("attention.layer_norm_rms_epsilon", "f32", "rms_norm_eps norm_eps")
LAYER_EPS: KeyMapping = ("attention.layer_norm_epsilon", "f32", "layer_norm_eps layer_norm_epsilon norm_epsilon")
HEAD: tuple[KeyMapping, ...] = (
    ("attention.key_length", "u32", "head_dim"),
    ("attention.value_length", "u32", "head_dim"),
)
THETA: KeyMapping = ("rope.freq_base", "f32", "rope.rope_theta")
WINDOW: KeyMapping = ("attention.sliding_window", "u32", "sliding_window")
VOCABULARY: KeyMapping = ("vocab_size", "u32", "vocab_size")
EXPERT_WIDTH: KeyMapping = ("expert_feed_forward_length", "u32", "moe_intermediate_size")
ROUTED: tuple[KeyMapping, ...] = (
    ("expert_count", "u32", "n_routed_experts"),
    ("expert_shared_count", "u32", "n_shared_experts"),
    ("expert_weights_scale", "f32", "routed_scaling_factor"),
    EXPERT_WIDTH,
)
_EXPERTS: tuple[KeyMapping, ...] = (
    ("expert_count", "u32", "num_local_experts num_experts n_routed_experts"),
    ("expert_used_count", "u32", "num_experts_per_tok num_experts_per_token top_k_experts"),
    ("expert_group_count", "u32", "n_group"),
    ("expert_group_used_count", "u32", "topk_group"),
)
_YARN: tuple[KeyMapping, ...] = (
    ("rope.scaling.original_context_length", "u32", f"rope.{ORIGINAL}"),
    ("rope.scaling.yarn_truncate", "bool", "rope.truncate"),
    ("rope.scaling.yarn_ext_factor", "f32", "rope.extrapolation_factor"),
    ("rope.scaling.yarn_attn_factor", "f32", "rope.attention_factor rope.attn_factor"),
    ("rope.scaling.yarn_beta_fast", "f32", "rope.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "f32", "rope.beta_slow"),
)
_SCORING_KEYS = (
    "score_function",
    "scoring_func",
    "score_func",
    "moe_router_activation",
    "moe_router_activation_func",
    "expert_selection_fn",
    "router_score_func",
    "router_score_function",
)
_SCORINGS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}


class Header:
    """Metadata with its types, and tensors with their shapes. `origins` has the config key behind each GGUF key."""

    def __init__(self, architecture: str, config: ConverterConfig, source: Checkpoint) -> None:
        self.architecture = architecture
        self.config, self.source = config, source
        self.metadata: dict[str, Any] = {"general.architecture": architecture}
        self.types = {"general.architecture": "str"}
        self.origins: dict[str, str] = {}
        self.tensors: Shapes = {}
        self.generated: dict[str, list[float]] = {}  # the tensors that the converter computes
        self.folded: dict[str, Any] = {}  # the config's factors that it multiplies into weights, and what each leaves
        self.halved = False  # it reorders the rows of Q and K from adjacent pairs into halves
        self.stored: set[str] = set()  # the names of the source's tensors
        self.has_tensors = False  # if not, `stored` has only those that the config implies

    def put(self, key: str, kind: str, value: Any) -> None:
        """Write a key under the architecture's name, as its type holds it."""
        key = f"{self.architecture}.{key}"
        if isinstance(value, list):
            kind = "array[i32]" if kind == "u32" else f"array[{kind}]"
        elif kind != "str":
            try:
                (value,) = struct.unpack(_CODES[kind], struct.pack(_CODES[kind], value))
            except (struct.error, OverflowError):
                why = f"it cannot store {value!r:.60} as {kind} in {key}"
                raise Unconvertible(self.config.last, why, CORRECT) from None
        self.metadata[key], self.types[key], self.origins[key] = value, kind, self.config.last

    def copy(self, *mappings: KeyMapping, needed: bool = False) -> None:
        """Write each mapping whose config key has a value."""
        for key, kind, names in mappings:
            value = (self.config.need if needed else self.config.get)(*names.split())
            if value is not None:
                self.put(key, kind, value)

    def generate(self, name: str, values: list[float]) -> None:
        """Add a vector that is computed from the config."""
        self.generated[f"{name}.weight"] = values
        self.tensors[f"{name}.weight"] = (len(values),)


def default_keys(h: Header, c: ConverterConfig) -> None:
    """The keys that the base class of the converters writes."""
    h.copy(*SIZES, KV_HEADS, RMS_EPS, LAYER_EPS, *HEAD, THETA, *_EXPERTS)
    if c.get("is_causal") is False or c.get("use_bidirectional_attention") is True:
        h.put("attention.causal", "bool", False)
    kind = c.get("rope.rope_type")
    if kind in ("linear", "yarn") and c.get("rope.factor") is not None:
        h.put("rope.scaling.type", "str", kind)
        h.copy(("rope.scaling.factor", "f32", "rope.factor"), *(_YARN if kind == "yarn" else ()))
    elif kind in ("su", "longrope"):
        h.put("rope.scaling.type", "str", "longrope")
    if (sections := c.get("rope.mrope_section")) is not None:
        h.put("rope.dimension_sections", "u32", [*sections, 0, 0, 0, 0][:4])
    if (local := c.local_rope.get("rope_theta")) is not None:
        h.put("rope.freq_base_swa", "f32", local)
    if listed := c.get("no_rope_layers"):
        flags = listed if len(listed) == c.depth else [layer not in listed for layer in range(c.depth)]
        h.put("attention.rope_pattern", "bool", list(map(bool, flags)))
    if (scoring := c.get(*_SCORING_KEYS)) is not None:
        if scoring not in _SCORINGS:
            raise Unconvertible(c.last, f"it does not know the scoring function {scoring!r:.60}", CORRECT)
        h.put("expert_gating_func", "u32", _SCORINGS[scoring])


def llama3_divisors(c: ConverterConfig) -> list[float]:
    """Llama 3's scaling, as the number that each pair's frequency is divided by."""
    factor, low, high = (c.need(f"rope.{key}") for key in ("factor", "low_freq_factor", "high_freq_factor"))
    divisors = []
    for pair in range(0, min(c.head, 1 << 16), 2):
        turns = c.need(f"rope.{ORIGINAL}") / (2 * math.pi * c.need("rope.rope_theta") ** (pair / c.head))
        kept = 1.0 if turns > high else 0.0 if turns < low else (turns - low) / (high - low)
        divisors.append(1 / (kept + (1 - kept) / factor))
    return divisors
