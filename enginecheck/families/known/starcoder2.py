"""StarCoder2: Mistral with LayerNorm, a plain FFN and biases. llama.cpp applies no window."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import LAYER_NORM, decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    return attention(
        m, x, rope(m), bias=c.flag("use_bias"), window=None if m.gguf else c.optional_size("sliding_window")
    )


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, bias=m.config.flag("use_bias"), scales=False)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={"vocab_size": 49152, "hidden_size": 3072, "intermediate_size": 12288, "num_hidden_layers": 30}
    | {"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": None, "max_position_embeddings": 4096}
    | {"hidden_act": "gelu_pytorch_tanh", "norm_epsilon": 1e-5, "sliding_window": None, "use_bias": True}
    | {"tie_word_embeddings": True},
    keys={"layer_norm_eps": "norm_epsilon"},
    norms=LAYER_NORM,
    names={"mlp.up_proj": "mlp.c_fc", "mlp.down_proj": "mlp.c_proj"},
    gguf=Gguf(inert=("attention.sliding_window", "attention.layer_norm_rms_epsilon")),
)
