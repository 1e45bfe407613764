"""FlexOlmo: OLMoE's blocks, each with its norm after it."""

from functools import partial

from enginecheck.families.family import Family
from enginecheck.families.known import llama, olmo2, olmoe

FAMILY = Family(
    partial(olmo2.forward, mixer=olmoe.normed_attention, ffn=olmoe.ffn),
    defaults=llama.BASE
    | {"vocab_size": 100352, "max_position_embeddings": 4096, "rope_theta": 5e5, "attention_bias": False}
    | {"num_experts": 7, "num_experts_per_tok": 5, "norm_topk_prob": False},
    aliases=olmoe.FAMILY.aliases,
)
