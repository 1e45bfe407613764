"""LLaVA: a language model with CLIP or SigLIP in front of it."""

from dataclasses import replace

from enginecheck.families.known import gemma3

FAMILY = replace(
    gemma3.FAMILY,
    text="llama",
    others=("mistral", "qwen2", "qwen3"),
    outer={"tie_word_embeddings": False},
    fixed={},
    tied_inside=True,
    inert=(
        *("projector_hidden_act", "vision_feature_layer", "vision_feature_select_strategy"),
        *("multimodal_projector_bias", "image_seq_length", "ignore_index", "vocab_size"),
    ),
    tower="llava",
)
