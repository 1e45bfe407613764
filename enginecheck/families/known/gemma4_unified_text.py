"""Gemma 4 Unified: Gemma 4 without experts or per-layer inputs."""

from enginecheck.families.family import Family
from enginecheck.families.known import gemma4_text

FAMILY = Family(
    lambda m: gemma4_text.forward(m, gemma4_text.dense),
    defaults=gemma4_text.DENSE_DEFAULTS
    | {"max_position_embeddings": 262144, "sliding_window": 1024, "use_bidirectional_attention": "vision"},
    keys={"hidden_act": "hidden_activation"},
)
