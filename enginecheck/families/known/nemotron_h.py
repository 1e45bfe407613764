"""Nemotron-H: each layer is one block, of Mamba-2, attention without rope, a plain FFN or experts."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.recurrent import NO_STEP_LIMITS, mamba2
from enginecheck.families.blocks.stream import head, head_role, norm
from enginecheck.families.builder import MOST_LAYERS, Builder
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE

LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}


def sparse(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    scale, narrow, bias = c.number("routed_scaling_factor"), c.optional_size("moe_latent_size"), c.flag("mlp_bias")
    how = routing(m, "sigmoid", normalize=c.flag("norm_topk_prob"), eps=1e-20, scale=scale, grouped=True)
    latent = m.linear(x, "mlp.fc1_latent_proj", narrow, bias) if narrow else None
    y = experts(m, x, how, c.size("moe_intermediate_size"), choice_bias=True, gated=False, latent=latent)
    y = m.linear(y, "mlp.fc2_latent_proj", m.hidden, bias) if narrow else y
    width = c.count("moe_shared_expert_intermediate_size")
    return y + plain_ffn(m, x, module="mlp.shared_experts", width=width, bias=bias)


def block(m: Builder, x: TracedTensor, kind: str) -> TracedTensor:
    if kind == LINEAR:
        return mamba2(m, x, m.config.size("mamba_head_dim"))
    if kind == FULL:
        return attention(m, x, None)
    return sparse(m, x) if kind == "moe" else plain_ffn(m, x, bias=m.config.flag("mlp_bias"))


def forward(m: Builder) -> TracedTensor:
    c = m.config
    listed = c.get("layer_types") is not None
    key = "layer_types" if listed else "hybrid_override_pattern"
    pattern = c.items(key) if listed else c.text(key)
    m.depth = len(pattern)  # whatever num_hidden_layers says
    if not 0 < m.depth <= MOST_LAYERS or not (listed or set(pattern) <= LETTERS.keys()):
        raise c.invalid(key, f"1 to {MOST_LAYERS} layers" + ("" if listed else f", each one of {' '.join(LETTERS)}"))
    x = m.ids.embed(m.weight("embed_tokens.weight", m.vocabulary, m.hidden))
    for layer in m.layers():
        kind = layer_type(m, FULL, tuple(LETTERS.values())) if listed else LETTERS[pattern[layer]]
        x = x + block(m, norm(m, x, "input_layernorm"), kind)
    x = norm(m, x, "norm")
    return m.linear(x, head_role(m), m.vocabulary) if m.task == GENERATE else head(m, x)  # never tied


FAMILY = Family(
    forward,
    defaults={"vocab_size": 131072, "hidden_size": 4096, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5}
    | {"num_hidden_layers": 4, "layers_block_type": None, "hybrid_override_pattern": "ME*-"}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    | {"intermediate_size": 21504, "mlp_hidden_act": "relu2", "mlp_bias": False}
    | {"mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4}
    | {"mamba_hidden_act": "silu", "use_bias": False, "use_conv_bias": True, "time_step_limit": NO_STEP_LIMITS}
    | {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "norm_topk_prob": True}
    | {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688, "moe_latent_size": None}
    | {"routed_scaling_factor": 1.0},
    inert=(
        *("tie_word_embeddings", "attention_bias", "sliding_window", "mamba_proj_bias", "expand", "n_shared_experts"),
        *("time_step_min", "time_step_max", "time_step_floor", "chunk_size", "use_mamba_kernels", "num_logits_to_keep"),
        *("mamba_ssm_cache_dtype", "residual_in_fp32", "rescale_prenorm_residual", "moe_shared_expert_overlap"),
        *("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
    ),
    keys={"rms_norm_eps": "layer_norm_epsilon", "hidden_act": "mlp_hidden_act", "num_experts": "n_routed_experts"}
    | {"num_heads": "mamba_num_heads", "state_size": "ssm_state_size"},
    aliases={"layer_types": "layers_block_type", "num_local_experts": "n_routed_experts"}
    | {"mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel", "mamba_conv_bias": "use_conv_bias"}
    | {"mamba_dt_limit": "time_step_limit"},
    names={"embed_tokens": "embeddings", "input_layernorm": "norm", "norm": "norm_f"}
    | {"self_attn": "mixer", "mlp": "mixer"},
    bodies=("backbone.", "model.", ""),
    more_bodies=("model.model.", "model.backbone.", "backbone.model."),
    more_heads=("model.lm_head", "backbone.lm_head"),
    left_out={r"mtp\.": "the draft (MTP) head"},
)
