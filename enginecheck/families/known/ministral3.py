"""Ministral 3: Mistral under YaRN, with queries that grow beyond the original context."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import Rotary, from_gguf, gguf_factor, head_size, parameters, rope, yarn_magnitude
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import Temperature, TracedTensor


def gguf_rope(m: Builder) -> Rotary:
    c = m.config
    rotary = from_gguf(m, head_size(m), rotations=(c.positive("beta_fast"), c.positive("beta_slow")))
    weight = c.number("rope_log_multiplier", least=0)
    if c.text("rope_type") != "yarn":
        return rotary
    magnitude = rotary.rope.magnitude / yarn_magnitude(gguf_factor(m), weight)
    return rotary._replace(rope=replace(rotary.rope, magnitude=magnitude))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary, keys = (gguf_rope(m), m.config) if m.gguf else (rope(m), parameters(m))
    beta = keys.number("llama_4_scaling_beta")
    length = keys.size("original_max_position_embeddings", m.config.size("max_position_embeddings"))
    window = None if m.gguf else m.config.optional_size("sliding_window")
    return attention(m, x, rotary, temperature=Temperature(beta, length) if beta else None, window=window)


FAMILY = Family(
    decoder(mixer, lambda m, x: llama.ffn(m, x) if m.gguf else gated_ffn(m, x)),
    defaults=llama.BASE
    | {
        "vocab_size": 131072,
        "intermediate_size": 14336,
        "num_hidden_layers": 34,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    gguf=Gguf(
        keys={
            "llama_4_scaling_beta": "attention.temperature_scale",
            "beta_fast": "rope.scaling.yarn_beta_fast",
            "beta_slow": "rope.scaling.yarn_beta_slow",
        },
        defaults={"llama_4_scaling_beta": 0.0, "beta_fast": 32.0, "beta_slow": 1.0, "mlp_bias": False},
        inert=("attention.sliding_window",),
        optional_biases=("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
        permuted=True,
        rope_factors="either",
    ),
)
