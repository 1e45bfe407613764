"""DINOv2: ViT with layer scale, and positions that are resized to the image."""

from enginecheck.families.blocks.stream import norm
from enginecheck.families.blocks.vision import NORMS, blocks, classifier, patch_embedding
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.vision import vit
from enginecheck.program import TracedTensor
from enginecheck.program.task import EMBED_IMAGES


def forward(m: Builder) -> TracedTensor:
    c = m.config
    width, gated = int(m.hidden * c.positive("mlp_ratio")), c.flag("use_swiglu_ffn")
    width = (int(width * 2 / 3) + 7) // 8 * 8 if gated else width
    x = patch_embedding(m, token=(1, 1), table=(1,), resize=True)
    x = blocks(m, x, width, c.flag("qkv_bias"), layer_scale=True, gated=gated)
    return classifier(m, norm(m, x, "norm"), "first", "rest")


FAMILY = Family(
    forward,
    task=EMBED_IMAGES,
    defaults=vit.DEFAULTS | {"mlp_ratio": 4, "layer_norm_eps": 1e-6, "patch_size": 14, "use_swiglu_ffn": False},
    inert=(
        *(
            "hidden_dropout_prob",
            "attention_probs_dropout_prob",
            "drop_path_rate",
            "layerscale_value",
            "use_mask_token",
        ),
        *("apply_layernorm", "reshape_hidden_states", "stage_names", "out_features", "out_indices"),
    ),
    norms=NORMS,
    names=vit.NAMES | {"ls1.gamma": "layer_scale1.lambda1", "ls2.gamma": "layer_scale2.lambda1"},
    bodies=("dinov2.", ""),
    inert_tensors=(r"(dinov2\.)?embeddings\.mask_token",),
)
