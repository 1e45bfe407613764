"""LLaVA: the hidden states of CLIP or SigLIP, through two projections."""

from enginecheck.families.towers import siglip
from enginecheck.families.towers.blocks import feature_layers, side_by_side, two_layer_projector
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.program import TracedTensor
from enginecheck.program.towers import merge_patches


def forward(m: TowerBuilder) -> TracedTensor:
    states = siglip.siglip(m) if m.config.get("model_type") == "siglip_vision_model" else siglip.clip(m)
    if (strategy := m.outer.text("vision_feature_select_strategy")) not in ("default", "full"):
        raise m.outer.invalid("vision_feature_select_strategy", "default or full")
    features = (merge_patches(x, m.grid, 1, first=int(strategy == "default")) for x in feature_layers(m, states))
    return two_layer_projector(m, side_by_side(features))


TOWER = Tower(
    forward,
    "llava",
    outer={"image_token_index": 32000, "projector_hidden_act": "gelu", "multimodal_projector_bias": True}
    | {"vision_feature_select_strategy": "default", "vision_feature_layer": -2},
    outer_aliases={"image_token_id": "image_token_index"},
    types={"clip_vision_model": siglip.CLIP, "siglip_vision_model": siglip.SIGLIP},
    unstated={"hidden_size": 1024, "intermediate_size": 4096, "patch_size": 14, "image_size": 336}
    | {"num_hidden_layers": 24, "num_attention_heads": 16},
    defaults={},
    inert=siglip.INERT,
    norms=siglip.NORMS,
    names=siglip.NAMES,
    bodies=siglip.BODIES,
    heads=siglip.HEADS,
    left_out={**siglip.POOLING, r".*\.post_layernorm\.": "what follows the tower's feature layer"},
)
