"""What llama.cpp's newer architectures with experts share: their keys for routing, and their patterns of windows."""

from collections.abc import Mapping
from typing import Any

from enginecheck.families.blocks.experts import Scoring, routing, stored_scoring
from enginecheck.families.builder import Builder
from enginecheck.program import Routing

EXPERT_KEYS = {
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "shared_intermediate_size": "expert_shared_feed_forward_length",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "expert_gating_func": "expert_gating_func",
}
_ABSENT = dict.fromkeys(EXPERT_KEYS, 0) | {"routed_scaling_factor": 0.0, "norm_topk_prob": False}
CONSTANTS = {"hidden_act": "silu"}


def absent(*keys: str) -> Mapping[str, Any]:
    """`Gguf.defaults` for those of EXPERT_KEYS that an architecture can do without."""
    return {key: _ABSENT[key] for key in keys}


def stated_routing(m: Builder, usual: Scoring | None = "sigmoid", scaled: bool = True, eps: float = 0.0) -> Routing:
    """The routing that the keys state. A function numbered 0 means the `usual` one, if the architecture has any."""
    c = m.config
    scale = c.number("routed_scaling_factor") if scaled else 0.0
    return routing(m, stored_scoring(m, usual), normalize=c.flag("norm_topk_prob"), eps=eps, scale=scale or 1.0)


def is_dense(m: Builder) -> bool:
    """Whether the current layer is one of the leading ones without experts."""
    return m.layer < m.config.count("first_k_dense_replace")


def listed(m: Builder, key: str = "sliding_window_pattern") -> bool:
    """The current layer's flag, in a list that has one for each block."""
    return bool(m.config.items(key, m.config.size("num_hidden_layers"))[m.layer])


def slides_by(m: Builder, period: int, full_first: bool = False) -> bool:
    """Whether the current layer has a window. Without a list, the last of each `period` has none, or else the first."""
    c, key = m.config, "sliding_window_pattern"
    if c.given(key):
        if not isinstance(c.get(key), int):
            return listed(m)
        period = c.count(key)
    return not period or bool((m.layer + (not full_first)) % period)


def local_theta(m: Builder) -> float:
    """The theta of the layers with a window, which by default is the model's."""
    return m.config.positive("rope_local_base_freq", m.config.positive("rope_theta"))
