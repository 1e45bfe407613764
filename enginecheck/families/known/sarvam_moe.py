"""Sarvam-30B: GLM-4.5 with a QK norm and rope on the whole head, published with Q, K and V in one matrix."""

from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import glm4_moe, sarvam_mla
from enginecheck.program import TracedTensor
from enginecheck.refusals import Program


def require_table_prefix(m: Builder) -> None:
    """transformers renames the published embedding only under its usual prefix."""
    table = m.name("/embed_tokens.weight")
    if table in m.tensors and "word_embeddings" in table and table != "model.word_embeddings.weight":
        why = f"the embedding is stored as {table}, and transformers looks for model.word_embeddings.weight"
        m.findings.refuse(Program(why, code="program.wrapper-prefix", key=table))


def forward(m: Builder) -> TracedTensor:
    require_table_prefix(m)
    return glm4_moe.FAMILY.forward(m)


FAMILY = Family(
    forward,
    defaults={**glm4_moe.FAMILY.defaults, "vocab_size": 262144, "intermediate_size": 8192, "num_hidden_layers": 19}
    | {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 64, "rms_norm_eps": 1e-6}
    | {"rope_theta": 8e6, "partial_rotary_factor": 1.0, "use_qk_norm": True, "num_nextn_predict_layers": 0}
    | {"num_experts_per_tok": 6, "moe_intermediate_size": 1024, "routed_scaling_factor": 2.5},
    aliases={**sarvam_mla.FAMILY.aliases, "use_qkv_bias": "attention_bias"},
    names={"self_attn.qkv_proj": "attention.query_key_value"},
    renamed={"embed_tokens": "word_embeddings", "self_attn.o_proj": "attention.dense"}
    | {"self_attn.q_norm": "attention.query_layernorm", "self_attn.k_norm": "attention.key_layernorm"}
    | {"mlp.gate.e_score_correction_bias": "mlp.gate.expert_bias"},
    classes=("Glm4Moe",),
)
