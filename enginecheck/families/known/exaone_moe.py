"""K-EXAONE: a QK norm, rope only in the layers that have a window, and DeepSeek-V3's experts."""

from enginecheck.families.blocks.experts import listed_as_sparse, stored_as
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, exaone4, llama
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if not listed_as_sparse(m, m.layer >= m.config.count("first_k_dense_replace")):
        return gated_ffn(m, x)
    role = stored_as(m, "mlp.e_score_correction_bias", "mlp.gate.e_score_correction_bias")
    return deepseek_v3.sparse(m, x, m.weight(role, m.config.size("num_experts")))


FAMILY = Family(
    decoder(exaone4.mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 102400, "intermediate_size": 16384, "num_key_value_heads": 32, "rms_norm_eps": 1e-5}
    | {"sliding_window": 4096, "sliding_window_pattern": 4, "layer_types": None}
    | {"mlp_layer_types": None, "first_k_dense_replace": 1}
    | {"num_experts": 64, "num_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1024}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
    keys={"n_shared_experts": "num_shared_experts"},
    left_out={r"mtp\.": "the draft (MTP) head"},
)
