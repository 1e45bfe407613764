"""MiniMax-M3 with its vision tower."""

from enginecheck.families.family import Wrapper

FAMILY = Wrapper(
    "minimax_m3_vl_text",
    bodies=("language_model.model.", "model.language_model.", "language_model.", "model.language_model.model."),
    more_bodies=("language_model.model.model.", "model.model.language_model."),
    heads=("language_model.lm_head", "lm_head"),
    left_out={r"(model\.)?(vision_tower|multi_modal_projector|patch_merge_mlp)\.": "the vision tower"},
    outer={"tie_word_embeddings": False},
    inert=("projector_hidden_size", "merged_hidden_size"),
    classes=("MiniMaxM3Sparse",),
    tied_inside=True,
)
