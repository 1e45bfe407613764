"""CLIP's vision tower: a norm before the blocks, and none on the last hidden state."""

from enginecheck.families.blocks.stream import norm
from enginecheck.families.blocks.vision import BASE, NORMS, blocks, classifier, patch_embedding
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor
from enginecheck.program.task import EMBED_IMAGES


def forward(m: Builder) -> TracedTensor:
    x = norm(m, patch_embedding(m, token=(), bias=False), "pre_layrnorm")
    return classifier(m, blocks(m, x, m.config.size("intermediate_size")), "rest")


FAMILY = Family(
    forward,
    task=EMBED_IMAGES,
    defaults=BASE | {"intermediate_size": 3072, "patch_size": 32, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5},
    inert=("projection_dim", "initializer_factor"),
    norms=NORMS,
    names={
        "layers": "encoder.layers",
        "patch_embed.proj": "embeddings.patch_embedding",
        "cls_token": "embeddings.class_embedding",
        "pos_embed": "embeddings.position_embedding.weight",
        "norm1": "layer_norm1",
        "norm2": "layer_norm2",
        "attn.proj": "self_attn.out_proj",
        **{f"attn.{part}": f"self_attn.{part}_proj" for part in "qkv"},
    },
    bodies=("vision_model.", ""),
    left_out={r"(vision_model\.)?post_layernorm\.|visual_projection\.": "the pooled image embedding"},
    classes=("CLIPVision",),
)
