"""BitNet b1.58: Llama with a norm before each block's last projection. Its ternary weights are a format."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("attention_bias"), inner_norm=True)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    gate, up = (m.linear(x, f"mlp.{name}_proj", m.config.size("intermediate_size")) for name in ("gate", "up"))
    return m.linear(norm(m, gate.activate(activation(m)) * up, "mlp.ffn_sub_norm"), "mlp.down_proj", m.hidden)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 128256, "hidden_size": 2560, "intermediate_size": 6912, "num_hidden_layers": 30}
    | {"num_attention_heads": 20, "num_key_value_heads": 5, "hidden_act": "relu2", "rms_norm_eps": 1e-5}
    | {"attention_bias": False, "rope_theta": 5e5},
)
