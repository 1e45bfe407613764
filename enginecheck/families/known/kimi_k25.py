"""Kimi K2.5 and its successors: Kimi K2 with a vision tower."""

from dataclasses import replace

from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Wrapper
from enginecheck.program import TracedTensor


def adapt(text: Family) -> Family:
    """The publisher stores `layers`. transformers saves them as `blocks`, and loads either."""

    def forward(m: Builder) -> TracedTensor:
        if any(f"{body}blocks.0.input_layernorm.weight" in m.tensors for body in m.family.bodies):
            m.respell(replace(m.family, names={"layers": "blocks"}))
        return text.forward(m)

    return replace(text, forward=forward)


FAMILY = Wrapper(
    "deepseek_v3",
    others=("kimi_k2",),
    bodies=("language_model.model.", "model.language_model.", "language_model.", "model.language_model.model."),
    more_bodies=("language_model.model.model.", "model.model.language_model."),
    heads=("language_model.lm_head", "lm_head"),
    more_heads=("model.lm_head", "language_model.model.lm_head", "model.language_model.lm_head"),
    left_out={r"(model\.)?(vision_tower|mm_projector)\.": "the vision tower"},
    outer={"tie_word_embeddings": True},
    inert=("projection_hidden_size", "projection_layer_norm_eps"),
    adapt=adapt,
)
