"""Llama 4 with its vision tower. transformers builds the text model from `text_config` alone."""

from enginecheck.families.family import Wrapper

FAMILY = Wrapper(
    "llama4_text",
    bodies=("language_model.model.", "model."),
    heads=("language_model.lm_head", "lm_head"),
    left_out={r"(vision_model|multi_modal_projector)\.": "the vision tower"},
    outer={"quantization_config": None},
    inert=("tie_word_embeddings",),
)
