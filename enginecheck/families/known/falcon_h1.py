"""Falcon-H1: Mamba-2 and attention side by side in every layer, with a factor at most steps."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.recurrent import amplified, mamba2, mamba_head_size
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.known import bamba
from enginecheck.program import TracedTensor


def factors(m: Builder, key: str, count: int) -> tuple[float, ...]:
    return (1.0,) * count if m.config.get(key) is None else m.config.numbers(key, count)


def state_space(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    size, normed = mamba_head_size(m, c.optional_size("mamba_d_ssm")), c.flag("mamba_rms_norm")
    if normed and c.flag("mamba_norm_before_gate"):
        m.refuse("mixer.unknown", "Mamba-2 with its norm before the gate", "mamba_norm_before_gate")
    return mamba2(
        m, x, size, normed=normed, out_bias=c.flag("projectors_bias"), factors=factors(m, "ssm_multipliers", 5)
    )


def self_attention(m: Builder, x: TracedTensor) -> TracedTensor:
    # A factor on the keys passes through rope to the scores.
    scale = m.config.number("key_multiplier") * heads(m).size ** -0.5
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), scale=scale)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    recurrent, attended = (
        block(m, x * m.config.number(f"{name}_in_multiplier")) * m.config.number(f"{name}_out_multiplier")
        for name, block in (("ssm", state_space), ("attention", self_attention))
    )
    return recurrent + attended


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    width, bias = m.config.size("intermediate_size"), m.config.flag("mlp_bias")
    on_gate, on_output = factors(m, "mlp_multipliers", 2)
    gate, up = (m.projection(f"mlp.{name}_proj", width, bias=bias) for name in ("gate", "up"))
    y = amplified(gate, on_gate)(x).activate(activation(m)) * up(x)
    return m.linear(y, "mlp.down_proj", m.hidden, bias) * on_output


def forward(m: Builder) -> TracedTensor:
    x = pre_norm_layers(m, embedding(m, m.config.number("embedding_multiplier")), mixer, ffn)
    return head(m, x, m.config.number("lm_head_multiplier"))


PLACES = ("embedding", "ssm_in", "ssm_out", "attention_in", "key", "attention_out", "lm_head")

FAMILY = replace(
    bamba.FAMILY,
    forward=forward,
    defaults=bamba.BASE
    | {f"{place}_multiplier": 1.0 for place in PLACES}
    | {"max_position_embeddings": 8192, "mlp_multipliers": None, "ssm_multipliers": None}
    | {"mamba_d_ssm": 1024, "mamba_rms_norm": False, "mamba_norm_before_gate": True, "projectors_bias": False},
)
