"""SigLIP's vision tower: no class token, and a final norm."""

from dataclasses import replace

from enginecheck.families.blocks.stream import norm
from enginecheck.families.blocks.vision import blocks, classifier, patch_embedding
from enginecheck.families.builder import Builder
from enginecheck.families.vision.clip_vision_model import FAMILY as CLIP
from enginecheck.program import TracedTensor


def forward(m: Builder) -> TracedTensor:
    x = blocks(m, patch_embedding(m, token=None), m.config.size("intermediate_size"))
    return classifier(m, norm(m, x, "post_layernorm"), "all")


FAMILY = replace(
    CLIP,
    forward=forward,
    defaults={**CLIP.defaults, "patch_size": 16, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    inert=("vision_use_head",),
    left_out={r"(vision_model\.)?head\.": "the pooled image embedding"},
    classes=("SiglipVision",),
)
