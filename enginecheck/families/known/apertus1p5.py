"""Apertus 1.5 with the tokenizers that turn pictures and sound into token ids."""

from enginecheck.families.family import LANGUAGE_MODEL, Wrapper
from enginecheck.families.known import apertus1p5_text

FAMILY = Wrapper(
    "apertus1p5_text",
    bodies=LANGUAGE_MODEL,
    more_bodies=("model.model.language_model.",),
    heads=("lm_head",),
    left_out=apertus1p5_text.TOWERS,
    outer={"tie_word_embeddings": False},
    inert=("image_token_offset", "audio_token_offset"),
)
