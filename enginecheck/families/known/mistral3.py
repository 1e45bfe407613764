"""Mistral Small 3 and Ministral 3 with their vision tower."""

from dataclasses import replace

from enginecheck.families.known import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    text="mistral",
    others=("ministral3", "ministral", "llama"),
    fixed={},
    inert=("projector_hidden_act", "vision_feature_layer", "multimodal_projector_bias", "spatial_merge_size"),
    tower="mistral3",
)
