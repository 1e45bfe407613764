"""Llama 4 with its vision tower. transformers builds the text model from `text_config` alone."""

from enginecheck.families.family import Wrapper

FAMILY = Wrapper(
    "llama4_text",
    bodies=("language_model.model.",),
    more_bodies=("language_model.model.model.model.", "model.language_model.model.model."),
    heads=("language_model.lm_head",),
    more_heads=(
        "model.language_model.lm_head",
        "model.language_model.model.lm_head",
        "language_model.model.model.lm_head",
    ),
    left_out={r"(vision_model|multi_modal_projector)\.": "the vision tower"},
    outer={"quantization_config": None},
    inert=("tie_word_embeddings",),
    tower="llama4",
    auto_is_text=True,
)
