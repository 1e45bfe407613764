"""DeepSeek-V3: latent attention, a few dense layers, then sigmoid-routed experts in groups beside shared ones."""

from typing import Literal

from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    rank = c.count("q_lora_rank") or None if m.gguf else c.optional_size("q_lora_rank")
    if m.gguf and (m.depth in (26, 27) or (m.depth, m.vocabulary) == (48, 128256)):
        rank = None  # llama.cpp tells the lite models by their depth
    return latent_attention(m, x, adjacent=c.flag("rope_interleave"), bias=c.flag("attention_bias"), q_rank=rank)


def scoring(m: Builder) -> Literal["softmax", "sigmoid"]:
    code = m.config.count("expert_gating_func") if m.gguf else 2
    if code > 2:
        m.refuse("ffn.unknown", f"routing by the function numbered {code}", "expert_gating_func")
    return "sigmoid" if code == 2 or (not code and m.depth in (47, 48) and m.vocabulary == 154880) else "softmax"


def sparse(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    width, scale = c.size("moe_intermediate_size"), c.number("routed_scaling_factor")
    scale = scale or 1.0 if m.gguf else scale
    how = routing(m, scoring(m), normalize=c.flag("norm_topk_prob"), eps=1e-20, scale=scale, grouped=True)
    y = experts(m, x, how, width, choice_bias=not m.gguf or m.has("mlp.gate.e_score_correction_bias"))
    return y + gated_ffn(m, x, module="mlp.shared_experts", width=width * c.size("n_shared_experts"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return gated_ffn(m, x) if m.layer < m.config.count("first_k_dense_replace") else sparse(m, x)


def forward(m: Builder) -> TracedTensor:
    if not m.gguf:
        m.leave_draft_layers(m.config.count("num_nextn_predict_layers", 0))
    return head(m, pre_norm_layers(m, embedding(m), mixer, ffn))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096, "attention_bias": False}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
    | {"first_k_dense_replace": 3, "rope_interleave": True, "num_nextn_predict_layers": 1},
    inert=("qk_head_dim",),
    keys={"num_experts": "n_routed_experts"},
    aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    gguf=Gguf(
        keys={
            "qk_rope_head_dim": "rope.dimension_count",
            "key_length_mla": "attention.key_length_mla",
            "value_length_mla": "attention.value_length_mla",
            "first_k_dense_replace": "leading_dense_block_count",
            "n_shared_experts": "expert_shared_count",
            "routed_scaling_factor": "expert_weights_scale",
            "norm_topk_prob": "expert_weights_norm",
            "expert_gating_func": "expert_gating_func",
        },
        defaults={"routed_scaling_factor": 0.0, "norm_topk_prob": False, "q_lora_rank": 0}
        | dict.fromkeys(("key_length_mla", "value_length_mla", "first_k_dense_replace", "expert_gating_func"), 0),
    ),
)
