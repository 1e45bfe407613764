"""Mamba-2: one state-space mixer a layer, with no attention and no FFN."""

from enginecheck.families.blocks.recurrent import NO_STEP_LIMITS, mamba2, mamba_head_size
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor


def refuse_rescaling(m: Builder) -> None:
    if m.config.flag("rescale_prenorm_residual") and m.depth > 1:
        what = "output projections that transformers scales down again each time that it loads them"
        m.refuse("mixer.unknown", what, "rescale_prenorm_residual")


def forward(m: Builder) -> TracedTensor:
    refuse_rescaling(m)
    x, size = embedding(m), mamba_head_size(m, m.config.size("inner_size") if m.gguf else None)
    for _ in m.layers():
        x = x + mamba2(m, norm(m, x, "input_layernorm"), size)
    return head(m, norm(m, x, "norm"))


GGUF = Gguf(
    keys={
        "conv_kernel": "ssm.conv_kernel",
        "inner_size": "ssm.inner_size",
        "state_size": "ssm.state_size",
        "num_heads": "ssm.time_step_rank",
        "n_groups": "ssm.group_count",
    },
    inert=("feed_forward_length", "attention.head_count"),
    names={
        "mixer.in_proj": "ssm_in",
        "mixer.conv1d": "ssm_conv1d",
        "mixer.dt_bias": "ssm_dt.bias",
        "mixer.A_log": "ssm_a",
        "mixer.D": "ssm_d",
        "mixer.norm": "ssm_norm",
        "mixer.out_proj": "ssm_out",
    },
)
FAMILY = Family(
    forward,
    defaults={"vocab_size": 32768, "hidden_size": 4096, "num_hidden_layers": 64, "layer_norm_epsilon": 1e-5}
    | {"num_heads": 128, "head_dim": 64, "state_size": 128, "expand": 2, "conv_kernel": 4, "n_groups": 8}
    | {"use_bias": False, "use_conv_bias": True, "hidden_act": "silu", "time_step_limit": NO_STEP_LIMITS}
    | {"tie_word_embeddings": False, "rescale_prenorm_residual": False},
    inert=("time_step_rank", "time_step_min", "time_step_max", "time_step_floor", "residual_in_fp32", "chunk_size"),
    keys={"rms_norm_eps": "layer_norm_epsilon", "mamba_d_head": "head_dim"},
    names={"embed_tokens": "embeddings", "input_layernorm": "norm", "norm": "norm_f"},
    bodies=("backbone.", ""),
    gguf=GGUF,
)
