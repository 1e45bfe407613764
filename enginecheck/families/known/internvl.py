"""InternVL, in transformers' own layout: a language model with InternViT in front of it."""

from dataclasses import replace

from enginecheck.families.known import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    text="qwen2",
    others=("qwen3", "qwen3_moe", "llama", "gpt_oss"),
    fixed={},
    inert=(
        *("projector_hidden_act", "vision_feature_layer", "vision_feature_select_strategy"),
        *("image_seq_length", "downsample_ratio"),
    ),
    tower=None,
)
