"""MiniMax-M2: a QK norm across all heads, partial rope, and sigmoid-routed experts under Mixtral's names."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.rope import head_size, rope
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama, mixtral
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m, partial=True), qk_norm="whole")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c, module = m.config, mixtral.module(m)
    bias = m.weight(f"{module}.e_score_correction_bias", c.size("num_experts"))
    return experts(m, x, routing(m, "sigmoid"), c.size("intermediate_size"), choice_bias=bias, module=module)


def forward(m: Builder) -> TracedTensor:
    c = m.config
    if dims := c.optional_size("rotary_dim"):  # the published configs have this in place of the factor
        c.defaults = {**c.defaults, "partial_rotary_factor": dims / head_size(m)}
    return head(m, pre_norm_layers(m, embedding(m), mixer, ffn))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 200064, "hidden_size": 3072, "intermediate_size": 1536, "num_hidden_layers": 62, "head_dim": 128}
    | {"num_attention_heads": 48, "num_key_value_heads": 8, "max_position_embeddings": 196608}
    | {"rope_theta": 5e6, "rotary_dim": None, "num_local_experts": 256, "num_experts_per_tok": 8},
    inert=mixtral.FAMILY.inert,
    aliases=mixtral.FAMILY.aliases,
    names=mixtral.NAMES,
)
