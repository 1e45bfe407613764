"""Mamba 1: one state-space mixer a layer, with no attention and no FFN."""

from enginecheck.families.blocks.mamba import GGUF_KEYS, GGUF_NAMES, InnerNorm, inner_width, mamba
from enginecheck.families.blocks.stream import embedding, epsilon, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import mamba2
from enginecheck.program import TracedTensor


def weightless(m: Builder, x: TracedTensor, _: str) -> TracedTensor:
    return x.rms_norm(None, epsilon(m) if m.gguf else m.config.number("mixer_rms_eps", least=0))


def forward(m: Builder, inner_norm: InnerNorm | None = None) -> TracedTensor:
    c = m.config
    mamba2.refuse_rescaling(m)
    if m.gguf and c.flag("dt_b_c_rms"):  # Falcon Mamba is converted to this architecture
        inner_norm = weightless
    # A stated intermediate_size wins over `expand`, which Falcon Mamba's config has as 16.
    inner = c.size("intermediate_size") if not m.gguf and c.given("intermediate_size") else inner_width(m)
    x = embedding(m)
    for _ in m.layers():
        x = x + mamba(m, norm(m, x, "input_layernorm"), inner, inner_norm)
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 32, "layer_norm_epsilon": 1e-5}
    | {"state_size": 16, "expand": 2, "conv_kernel": 4, "time_step_rank": "auto", "hidden_act": "silu"}
    | {"use_bias": False, "use_conv_bias": True, "tie_word_embeddings": True, "rescale_prenorm_residual": False},
    inert=(
        *("time_step_scale", "time_step_min", "time_step_max", "time_step_floor", "time_step_init_scheme"),
        *("residual_in_fp32", "use_mambapy", "use_associative_scan"),
    ),
    keys={"rms_norm_eps": "layer_norm_epsilon"},
    names=mamba2.FAMILY.names,
    bodies=("backbone.", ""),
    gguf=Gguf(
        keys=GGUF_KEYS | {"dt_b_c_rms": "ssm.dt_b_c_rms"},
        defaults={"dt_b_c_rms": False},
        inert=("feed_forward_length", "attention.head_count"),
        names=GGUF_NAMES,
    ),
)
