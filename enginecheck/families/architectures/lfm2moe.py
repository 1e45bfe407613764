"""The GGUF architecture `lfm2moe`. llama.cpp always normalises the experts' weights, and never scales them."""

from dataclasses import replace

from enginecheck.families.blocks.experts import experts, routing, stored_scoring
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import lfm2, lfm2_moe
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if m.layer < c.count("num_dense_layers"):
        return gated_ffn(m, x)
    return experts(m, x, routing(m, stored_scoring(m)), c.size("moe_intermediate_size"), choice_bias=True)


GGUF = Gguf(
    keys={"conv_L_cache": "shortconv.l_cache", "num_dense_layers": "leading_dense_block_count"}
    | {"expert_gating_func": "expert_gating_func", "sliding_window": None},
    defaults={"sliding_window": 0, "num_dense_layers": 0, "hidden_act": "silu"},
    inert=("feed_forward_length",),  # where no layer is dense
    counts=("moe_intermediate_size", "expert_gating_func", "num_experts", "num_experts_per_tok"),
    names={"norm": "token_embd_norm", "conv": "shortconv"},
)
FAMILY = replace(lfm2_moe.FAMILY, forward=decoder(lfm2.mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("lfm2moe", "lfm2_moe", ("expert_gating_func",), FAMILY)
