"""Gemma 4 with its vision and audio towers."""

from enginecheck.families.family import LANGUAGE_MODEL, Wrapper

FAMILY = Wrapper(
    "gemma4_text",
    bodies=LANGUAGE_MODEL,
    more_bodies=("model.model.language_model.",),
    heads=("lm_head",),
    left_out={
        r"(model\.)?(vision_tower|vision_embedder|embed_vision)\.": "the vision tower",
        r"(model\.)?(audio_tower|embed_audio)\.": "the audio tower",
    },
    outer={"tie_word_embeddings": True},
    inert=("vision_soft_tokens_per_image",),
    tower="gemma4",
)
