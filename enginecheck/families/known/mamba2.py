"""Mamba-2: one state-space mixer a layer, with no attention and no FFN."""

from enginecheck.families.blocks.recurrent import NO_STEP_LIMITS, mamba2
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor


def head_size(m: Builder) -> int:
    c = m.config
    heads, inner = c.size("num_heads"), c.size("inner_size") if m.gguf else c.size("expand") * m.hidden
    if inner % heads:
        raise c.invalid("num_heads", f"a divisor of the inner width, {inner}")
    if not m.gguf and c.size("head_dim") != inner // heads:
        raise c.invalid("head_dim", f"the inner width over the heads, {inner // heads}")
    return inner // heads


def forward(m: Builder) -> TracedTensor:
    x, size = embedding(m), head_size(m)
    for _ in m.layers():
        x = x + mamba2(m, norm(m, x, "input_layernorm"), size)
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 32768, "hidden_size": 4096, "num_hidden_layers": 64, "layer_norm_epsilon": 1e-5}
    | {"num_heads": 128, "head_dim": 64, "state_size": 128, "expand": 2, "conv_kernel": 4, "n_groups": 8}
    | {"use_bias": False, "use_conv_bias": True, "hidden_act": "silu", "time_step_limit": NO_STEP_LIMITS}
    | {"tie_word_embeddings": False},
    inert=(
        *("time_step_rank", "time_step_min", "time_step_max", "time_step_floor"),
        *("residual_in_fp32", "rescale_prenorm_residual", "chunk_size"),
    ),
    keys={"rms_norm_eps": "layer_norm_epsilon"},
    names={"embed_tokens": "embeddings", "input_layernorm": "norm", "norm": "norm_f"},
    bodies=("backbone.", ""),
    gguf=Gguf(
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
    ),
)
