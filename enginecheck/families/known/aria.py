"""Aria with its vision tower."""

from dataclasses import replace

from enginecheck.families.known import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    text="aria_text",
    # Under "model.model.", transformers does not rename the published experts.
    more_bodies=("language_model.model.model.", "model.language_model.model.model."),
    outer={"tie_word_embeddings": False},
    fixed={},
    inert=("vision_feature_layer", "projector_patch_to_query_dict", "max_value_projector_patch_to_query_dict"),
    tower=None,
)
