"""Command A Vision and Command A+ with their vision tower. This class does not scale the logits."""

from enginecheck.families.family import LANGUAGE_MODEL, Wrapper
from enginecheck.families.known import gemma3

FAMILY = Wrapper(
    "cohere2",
    bodies=LANGUAGE_MODEL,
    heads=("lm_head",),
    left_out=gemma3.FAMILY.left_out,
    others=("cohere2_moe",),
    outer={"tie_word_embeddings": True},
    fixed={"logit_scale": 1.0},
    inert=("downsample_factor", "alignment_intermediate_size"),
)
