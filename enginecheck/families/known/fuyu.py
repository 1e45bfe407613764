"""Fuyu: Persimmon, with one projection in place of a vision tower."""

from dataclasses import replace

from enginecheck.families.known import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    text="persimmon",
    others=("persimmon",),
    left_out={r"(model\.)?vision_embed_tokens\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    fixed={},
    inert=("image_size", "patch_size", "num_channels"),
    tower=None,
    needs_text_config=True,
)
