"""Qwen3.5 with its vision tower."""

from enginecheck.families.family import LANGUAGE_MODEL, Wrapper
from enginecheck.families.known import qwen3_5_text

FAMILY = Wrapper(
    "qwen3_5_text",
    bodies=(
        *LANGUAGE_MODEL,
        "model.language_model.model.language_model.",
        "language_model.model.language_model.model.",
    ),
    more_bodies=("model.model.language_model.",),
    heads=("lm_head",),
    left_out={**qwen3_5_text.FAMILY.left_out, r"visual\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    tower="qwen3_5",
    auto_is_text=True,
    finds_text_config=True,
)
