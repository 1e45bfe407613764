"""Mistral 3: Pixtral on a picture of any size, then squares of patches joined, and LLaVA's projector."""

from functools import partial

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import norm
from enginecheck.families.family import Norms
from enginecheck.families.towers import siglip
from enginecheck.families.towers.blocks import (
    attention,
    convolved,
    feature_layers,
    layers,
    rope,
    side_by_side,
    two_layer_projector,
)
from enginecheck.families.towers.builder import Tower, TowerBuilder
from enginecheck.program import TracedTensor
from enginecheck.program.towers import merge_patches


def forward(m: TowerBuilder) -> TracedTensor:
    x = norm(m, convolved(m, m.patches(m.config.size("num_channels")), "patch_conv", False), "ln_pre")
    mixer = partial(attention, rotary=rope(m, "alternating"), bias=False)
    x = side_by_side(feature_layers(m, layers(m, x, mixer, gated_ffn)))
    x = x.rms_norm(m.weight(m.projector("norm.weight"), m.hidden), m.text.config.number("rms_norm_eps", least=0))
    x = merge_patches(x, m.grid, m.outer.size("spatial_merge_size"), "by-channel")
    return two_layer_projector(m, m.linear(x, m.projector("patch_merger.merging_layer"), m.hidden))


_PIXTRAL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}

TOWER = Tower(
    forward,
    "pixtral",
    outer={"image_token_index": 10, "projector_hidden_act": "gelu", "multimodal_projector_bias": False}
    | {"vision_feature_layer": -1, "spatial_merge_size": 2},
    outer_aliases={"image_token_id": "image_token_index"},
    types={"pixtral": _PIXTRAL | {"num_channels": 3, "patch_size": 16, "hidden_act": "gelu", "rope_theta": 10000.0}},
    unstated={"patch_size": 14},
    defaults={},
    inert=("image_size", "head_dim", "vocab_size"),
    norms=Norms(eps=1e-5),
    names={
        "layers": "transformer.layers",
        "layer_norm1": "attention_norm",
        "layer_norm2": "ffn_norm",
        "self_attn": "attention",
        "self_attn.out_proj": "attention.o_proj",
        "mlp": "feed_forward",
    },
    bodies=siglip.BODIES[1::2],
    heads=siglip.HEADS,
)
