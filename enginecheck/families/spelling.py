"""What most GGUF architectures call the keys and tensors that blocks ask for."""

from typing import Any

RANK = 4  # the `pooling_type` of a reranker; the lower ones shape only embeddings

KEYS: dict[str, str | None] = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "v_head_dim": "attention.value_length",
    "is_causal": "attention.causal",
    "pooling_type": "pooling_type",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "sliding_window": "attention.sliding_window",
    "sliding_window_pattern": "attention.sliding_window_pattern",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope_theta": "rope.freq_base",
    "rope_local_base_freq": "rope.freq_base_swa",
    "rotary_dim": "rope.dimension_count",
    "rope_type": "rope.scaling.type",
    "rope_factor": "rope.scaling.factor",
    "rope_scale_linear": "rope.scale_linear",
    "rope_attn_factor": "rope.scaling.attn_factor",
    "rope_log_multiplier": "rope.scaling.yarn_log_multiplier",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
}

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("num_key_value_heads", "head_dim", "v_head_dim", "rotary_dim", "rope_local_base_freq"), None),
    **dict.fromkeys(("rope_factor", "rope_scale_linear", "original_max_position_embeddings"), None),
    **dict.fromkeys(("num_nextn_predict_layers", "num_experts", "num_experts_per_tok", "n_group", "topk_group"), 0),
    "is_causal": True,
    "pooling_type": 0,
    "rope_theta": 10000.0,
    "rope_type": "linear",
    "rope_attn_factor": 1.0,
    "rope_log_multiplier": 0.0,
}

# Converters write these for any architecture. llama.cpp acts on them only where a family reads them.
INERT = (
    "vocab_size",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_truncate",
    "attention.rope_pattern",
    "tensor_data_layout",
)

WINDOW_KEYS = ("attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa")
SSM_KEYS = ("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank")
EPSILON_KEYS = ("attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon")
# Converters write these whenever a config has them. llama.cpp reads each only where `Architecture.reads` has it.
SOMETIMES_READ = frozenset((*WINDOW_KEYS, *SSM_KEYS, *EPSILON_KEYS, "rope.dimension_sections", "expert_gating_func"))

NAMES: dict[str, str] = {
    "layers": "blk",
    "embed_tokens": "token_embd",
    "embed_positions": "position_embd",
    "embed_types": "token_types",
    "embed_norm": "token_embd_norm",
    "attention_norm": "attn_output_norm",
    "ffn_output_norm": "layer_output_norm",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "self_attn.k_b_proj": "attn_k_b",
    "self_attn.v_b_proj": "attn_v_b",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.experts.gate_proj": "ffn_gate_exps",
    "mlp.experts.up_proj": "ffn_up_exps",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
    "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
    "mlp.shared_experts.up_proj": "ffn_up_shexp",
    "mlp.shared_experts.down_proj": "ffn_down_shexp",
}

OPTIONAL_BIASES = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.qkv_proj")

# The matrices whose output llama.cpp multiplies by a `.scale` tensor, if there is one.
SCALED = frozenset(
    (
        *("attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
        *("ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp", "ssm_in", "ssm_out", "ssm_alpha", "ssm_beta", "//output"),
    )
)
