"""ViT: a class token, learned positions, pre-norm blocks and a final norm."""

from enginecheck.families.blocks.stream import norm
from enginecheck.families.blocks.vision import BASE, NORMS, blocks, classifier, patch_embedding
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor
from enginecheck.program.task import EMBED_IMAGES


def forward(m: Builder) -> TracedTensor:
    x = patch_embedding(m, token=(1, 1), table=(1,))
    x = blocks(m, x, m.config.size("intermediate_size"), m.config.flag("qkv_bias"))
    return classifier(m, norm(m, x, "norm"), "first")


NAMES = {
    "layers": "encoder.layer",
    "patch_embed.proj": "embeddings.patch_embeddings.projection",
    "cls_token": "embeddings.cls_token",
    "pos_embed": "embeddings.position_embeddings",
    "norm": "layernorm",
    "attn.q": "attention.attention.query",
    "attn.k": "attention.attention.key",
    "attn.v": "attention.attention.value",
    "attn.proj": "attention.output.dense",
}
DEFAULTS = BASE | {"hidden_act": "gelu", "qkv_bias": True, "head_dim": None}

FAMILY = Family(
    forward,
    task=EMBED_IMAGES,
    defaults=DEFAULTS | {"intermediate_size": 3072, "layer_norm_eps": 1e-12, "patch_size": 16},
    inert=("hidden_dropout_prob", "attention_probs_dropout_prob", "encoder_stride", "pooler_output_size", "pooler_act"),
    norms=NORMS,
    names=NAMES
    | {
        "norm1": "layernorm_before",
        "norm2": "layernorm_after",
        "mlp.fc1": "intermediate.dense",
        "mlp.fc2": "output.dense",
    },
    bodies=("vit.", ""),
    inert_tensors=(r"(vit\.)?embeddings\.mask_token",),
    left_out={r"(vit\.)?pooler\.": "the pooler"},
)
