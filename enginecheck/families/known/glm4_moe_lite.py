"""GLM-4.7-Flash: DeepSeek-V3 with a list of the layers that have experts."""

from functools import partial

from enginecheck.families.blocks.experts import listed_as_sparse
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return deepseek_v3.sparse(m, x) if listed_as_sparse(m, m.layer > 0) else gated_ffn(m, x)


FAMILY = Family(
    partial(deepseek_v3.forward, ffn=ffn),
    defaults=deepseek_v3.SIZES
    | deepseek_v3.LATENT
    | {"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47}
    | {"num_attention_heads": 20, "num_key_value_heads": 20, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5}
    | {"q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "rope_interleave": True}
    | {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, "mlp_layer_types": None}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.8},
    inert=("qk_head_dim",),
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts", "head_dim": "qk_rope_head_dim"},
)
