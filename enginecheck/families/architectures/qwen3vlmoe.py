"""The GGUF architecture `qwen3vlmoe`: the attention of `qwen3vl`, and the experts of `qwen3moe`."""

from dataclasses import replace

from enginecheck.families.blocks.stream import decoder
from enginecheck.families.family import Architecture
from enginecheck.families.known import qwen3_moe, qwen3_vl

GGUF = replace(
    qwen3_vl.GGUF,
    defaults={**qwen3_vl.GGUF.defaults, "norm_topk_prob": True, "moe_intermediate_size": 0},
    inert=("expert_shared_feed_forward_length",),
)
FAMILY = replace(qwen3_moe.FAMILY, forward=decoder(qwen3_vl.mixer, qwen3_moe.ffn), gguf=GGUF)
ARCHITECTURE = Architecture("qwen3vlmoe", "qwen3_vl_moe", ("rope.dimension_sections",), FAMILY)
