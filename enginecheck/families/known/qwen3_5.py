"""Qwen3.5 with its vision tower. transformers builds the language model from `text_config` alone."""

from enginecheck.families.family import Wrapper
from enginecheck.families.known import qwen3_5_text

FAMILY = Wrapper(
    "qwen3_5_text",
    bodies=("model.language_model.", "model.", ""),
    heads=("lm_head",),
    left_out=qwen3_5_text.FAMILY.left_out,
    inert=("tie_word_embeddings",),
)
