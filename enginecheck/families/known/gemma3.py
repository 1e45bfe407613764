"""Gemma 3 with its vision tower."""

from enginecheck.families.family import Wrapper

FAMILY = Wrapper(
    "gemma3_text",
    bodies=("language_model.model.", "model.language_model.", "language_model.", "model.language_model.model."),
    more_bodies=("language_model.model.model.", "model.model.language_model.", "model.language_model.model.model."),
    heads=("language_model.lm_head", "lm_head"),
    left_out={r"(model\.)?(vision_tower|multi_modal_projector)\.": "the vision tower"},
    outer={"tie_word_embeddings": True},
    fixed={"final_logit_softcapping": None},
    inert=("mm_tokens_per_image",),
    tower="gemma3",
)
