"""Gemma 4 with its vision and audio towers."""

from enginecheck.families.family import Wrapper

FAMILY = Wrapper(
    "gemma4_text",
    bodies=("model.language_model.", "language_model."),
    heads=("lm_head",),
    left_out={
        r"(model\.)?(vision_tower|vision_embedder|embed_vision)\.": "the vision tower",
        r"(model\.)?(audio_tower|embed_audio)\.": "the audio tower",
    },
    outer={"tie_word_embeddings": True},
    inert=("vision_soft_tokens_per_image",),
)
