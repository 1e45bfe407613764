"""The header that conversion is predicted to write, and the keys that it writes for most families."""

import math
import struct
from typing import Any

from enginecheck.runtimes.llamacpp.converter_config import ORIGINAL, Settings, Unconvertible

Shapes = dict[str, tuple[int, ...]]

_CODES = {"u32": "<I", "f32": "<f", "bool": "<?"}

# Rows of (GGUF key, its type, the config keys of which the first that is there counts).
Row = tuple[str, str, str]
SIZES: tuple[Row, ...] = (
    ("context_length", "u32", "max_position_embeddings n_ctx n_positions"),
    ("embedding_length", "u32", "hidden_size n_embd"),
    ("feed_forward_length", "u32", "prefix_dense_intermediate_size dense_intermediate_size intermediate_size"),
    ("attention.head_count", "u32", "num_attention_heads n_head"),
)
KV_HEADS: Row = ("attention.head_count_kv", "u32", "num_key_value_heads n_kv_heads")
RMS_EPS: Row = ("attention.layer_norm_rms_epsilon", "f32", "rms_norm_eps norm_eps")
LAYER_EPS: Row = ("attention.layer_norm_epsilon", "f32", "layer_norm_eps layer_norm_epsilon norm_epsilon")
HEAD: tuple[Row, ...] = (("attention.key_length", "u32", "head_dim"), ("attention.value_length", "u32", "head_dim"))
THETA: Row = ("rope.freq_base", "f32", "rope.rope_theta")
_EXPERTS: tuple[Row, ...] = (
    ("expert_count", "u32", "num_local_experts num_experts n_routed_experts"),
    ("expert_used_count", "u32", "num_experts_per_tok num_experts_per_token top_k_experts"),
    ("expert_group_count", "u32", "n_group"),
    ("expert_group_used_count", "u32", "topk_group"),
)
_YARN: tuple[Row, ...] = (
    ("rope.scaling.original_context_length", "u32", f"rope.{ORIGINAL}"),
    ("rope.scaling.yarn_truncate", "bool", "rope.truncate"),
    ("rope.scaling.yarn_ext_factor", "f32", "rope.extrapolation_factor"),
    ("rope.scaling.yarn_attn_factor", "f32", "rope.attention_factor rope.attn_factor"),
    ("rope.scaling.yarn_beta_fast", "f32", "rope.beta_fast"),
    ("rope.scaling.yarn_beta_slow", "f32", "rope.beta_slow"),
)
_SCORING_KEYS = ("score_function", "scoring_func", "score_func", "moe_router_activation", "expert_selection_fn")
_SCORINGS = {"softmax": 1, "sigmoid": 2, "sqrtsoftplus": 4}


class Header:
    """Metadata with its types, and tensors with their shapes. `origins` has the config key behind each GGUF key."""

    def __init__(self, architecture: str, settings: Settings) -> None:
        self.architecture = architecture
        self.settings = settings
        self.metadata: dict[str, Any] = {"general.architecture": architecture}
        self.types = {"general.architecture": "str"}
        self.origins: dict[str, str] = {}
        self.tensors: Shapes = {}
        self.generated: dict[str, list[float]] = {}  # the tensors that the converter works out

    def put(self, key: str, kind: str, value: Any) -> None:
        """Write a key under the architecture's name, as its type holds it."""
        key = f"{self.architecture}.{key}"
        if isinstance(value, list):
            kind = "array[bool]" if kind == "bool" else "array[i32]"
        elif kind != "str":
            try:
                (value,) = struct.unpack(_CODES[kind], struct.pack(_CODES[kind], value))
            except (struct.error, OverflowError):
                raise Unconvertible(self.settings.last, f"it cannot store {value!r:.60} as {kind} in {key}") from None
        self.metadata[key], self.types[key], self.origins[key] = value, kind, self.settings.last

    def copy(self, *rows: Row, needed: bool = False) -> None:
        """Write each row whose config key has a value."""
        for key, kind, names in rows:
            value = (self.settings.need if needed else self.settings.get)(*names.split())
            if value is not None:
                self.put(key, kind, value)

    def generate(self, name: str, values: list[float]) -> None:
        """Add a vector that is worked out from the config."""
        self.generated[f"{name}.weight"] = values
        self.tensors[f"{name}.weight"] = (len(values),)


def usual_keys(h: Header, s: Settings) -> None:
    """What is written for any family that does not have a list of its own."""
    h.copy(*SIZES, KV_HEADS, RMS_EPS, LAYER_EPS, *HEAD, THETA, *_EXPERTS)
    if s.get("is_causal") is False or s.get("use_bidirectional_attention") is True:
        h.put("attention.causal", "bool", False)
    kind = s.get("rope.rope_type")
    if kind in ("linear", "yarn") and s.get("rope.factor") is not None:
        h.put("rope.scaling.type", "str", kind)
        h.copy(("rope.scaling.factor", "f32", "rope.factor"), *(_YARN if kind == "yarn" else ()))
    elif kind in ("su", "longrope"):
        h.put("rope.scaling.type", "str", "longrope")
    if (sections := s.get("rope.mrope_section")) is not None:
        h.put("rope.dimension_sections", "u32", [*sections, 0, 0, 0, 0][:4])
    if (local := s.local_rope.get("rope_theta")) is not None:
        h.put("rope.freq_base_swa", "f32", local)
    if listed := s.get("no_rope_layers"):
        flags = listed if len(listed) == s.depth else [layer not in listed for layer in range(s.depth)]
        h.put("attention.rope_pattern", "bool", list(map(bool, flags)))
    if (scoring := s.get(*_SCORING_KEYS)) is not None:
        if scoring not in _SCORINGS:
            raise Unconvertible(s.last, f"it does not know the scoring {scoring!r:.60}")
        h.put("expert_gating_func", "u32", _SCORINGS[scoring])


def llama3_divisors(s: Settings) -> list[float]:
    """Llama 3's scaling, as the number that each pair's frequency is divided by."""
    factor, low, high = (s.need(f"rope.{key}") for key in ("factor", "low_freq_factor", "high_freq_factor"))
    divisors = []
    for pair in range(0, min(s.head, 1 << 16), 2):
        turns = s.need(f"rope.{ORIGINAL}") / (2 * math.pi * s.need("rope.rope_theta") ** (pair / s.head))
        kept = 1.0 if turns > high else 0.0 if turns < low else (turns - low) / (high - low)
        divisors.append(1 / (kept + (1 - kept) / factor))
    return divisors
