"""North Micro Vision. On text alone, every axis of its rope has the same position."""

from enginecheck.families.family import LANGUAGE_MODEL, Wrapper

FAMILY = Wrapper(
    "cohere_compass_text",
    bodies=LANGUAGE_MODEL,
    more_bodies=("model.model.language_model.",),
    heads=("lm_head",),
    left_out={r"(model\.)?visual\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
)
