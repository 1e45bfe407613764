"""DeepSeek-V3: latent attention, a few dense layers, then sigmoid-routed experts in groups beside shared ones."""

from enginecheck.families.blocks.experts import Scoring, experts, routing, stored_scoring, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.stream import Sublayer, embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    rank = c.count("q_lora_rank") or None if m.gguf else c.optional_size("q_lora_rank")
    if m.gguf and (m.depth in (26, 27) or (m.depth, m.vocabulary) == (48, 128256)):
        rank = None  # llama.cpp recognises the lite models by their depth
    return latent_attention(m, x, adjacent=c.flag("rope_interleave"), bias=c.flag("attention_bias"), q_rank=rank)


def routed(m: Builder, x: TracedTensor, bias: bool | TracedTensor = True, usual: Scoring = "sigmoid") -> TracedTensor:
    """`usual` is the scoring unless a GGUF names another."""
    c = m.config
    scoring = stored_scoring(m, usual) if m.gguf else usual
    scale = c.number("routed_scaling_factor", 1.0) or (1.0 if m.gguf else 0.0)
    how = routing(m, scoring, normalize=c.flag("norm_topk_prob"), eps=1e-20, scale=scale, grouped=True)
    return experts(m, x, how, c.size("moe_intermediate_size"), choice_bias=bias)


def sparse(m: Builder, x: TracedTensor, bias: bool | TracedTensor = True, usual: Scoring = "sigmoid") -> TracedTensor:
    shared = m.config.count("n_shared_experts", least=1 if m.gguf else 0)
    return with_shared(m, x, routed(m, x, bias, usual), shared * m.config.size("moe_intermediate_size"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.layer < m.config.count("first_k_dense_replace"):
        return gated_ffn(m, x)
    if not m.gguf:
        return sparse(m, x)
    # The architecture also holds DeepSeek-V2, and GLM-4.7-Flash from before converters named its scoring.
    flash = m.depth in (47, 48) and m.vocabulary == 154880
    return sparse(m, x, m.has("mlp.gate.e_score_correction_bias"), "sigmoid" if flash else "softmax")


def forward(m: Builder, mixer: Sublayer = mixer, ffn: Sublayer = ffn) -> TracedTensor:
    c, key = m.config, "num_nextn_predict_layers"
    if not m.gguf:
        m.leave_draft_layers(c.count(key, 0) if c.knows(key) or c.given(key) else 1)
    return head(m, pre_norm_layers(m, embedding(m), mixer, ffn))


LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SIZES = (
    llama.BASE
    | {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61}
    | {"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096, "attention_bias": False}
    | {"n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
)
GGUF_KEYS = {
    "first_k_dense_replace": "leading_dense_block_count",
    "n_shared_experts": "expert_shared_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "expert_gating_func": "expert_gating_func",
}
GGUF_LATENT_KEYS = {"qk_rope_head_dim": "rope.dimension_count"}
GGUF_LATENT_KEYS |= {key: f"attention.{key}" for key in ("key_length_mla", "value_length_mla")}
GGUF_DEFAULTS = {"routed_scaling_factor": 0.0, "norm_topk_prob": False, "first_k_dense_replace": 0}
GGUF_DEFAULTS |= {"expert_gating_func": 0}
# Where all layers are of one kind, nothing acts on the keys of the other.
GGUF_INERT = (*GGUF_KEYS.values(), "feed_forward_length", "expert_feed_forward_length", "expert_count")
GGUF_INERT += ("expert_used_count", "expert_group_count", "expert_group_used_count")

FAMILY = Family(
    forward,
    defaults=SIZES | LATENT | {"first_k_dense_replace": 3, "rope_interleave": True, "num_nextn_predict_layers": 1},
    inert=("qk_head_dim",),
    keys={"num_experts": "n_routed_experts"},
    aliases={"num_local_experts": "n_routed_experts", "num_mtp_layers": "num_nextn_predict_layers"},
    gguf=Gguf(
        draft_blocks=True,
        fused_banks=True,
        keys=GGUF_KEYS | GGUF_LATENT_KEYS,
        defaults=GGUF_DEFAULTS | dict.fromkeys(("key_length_mla", "value_length_mla", "q_lora_rank"), 0),
        inert=GGUF_INERT,
        names={"//output": "output"},  # spelled so, the head takes no stored scale, as in this architecture's graph
    ),
)
