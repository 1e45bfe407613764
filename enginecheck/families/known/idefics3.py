"""Idefics3 and SmolVLM: Llama with a vision tower."""

from enginecheck.families.family import Wrapper

FAMILY = Wrapper(
    "llama",
    others=("mistral", "qwen2", "qwen3"),
    bodies=("model.text_model.", "text_model."),
    more_bodies=("model.model.text_model.",),
    heads=("lm_head",),
    left_out={r"(model\.)?(vision_model|connector)\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    inert=("scale_factor",),
    tower="idefics3",
)
