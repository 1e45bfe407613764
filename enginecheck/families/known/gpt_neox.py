"""GPT-NeoX (Pythia): parallel blocks with a norm each, rope on part of a head, and Q, K and V stored head by head."""

from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.classic import even_heads, partial_rope
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, parallel_layers, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import gpt2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    gpt2.require_qkv_bias(m)
    # A stray head_dim reaches the rope alone.
    h = heads(m) if m.gguf else even_heads(m)
    return attention(m, x, partial_rope(m), shape=h, bias=m.config.flag("attention_bias"), fused="by-head")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, bias=True, scales=False)


def forward(m: Builder) -> TracedTensor:
    x = embedding(m)
    if m.config.flag("use_parallel_residual"):
        return head(m, parallel_layers(m, x, mixer, ffn, ("input_layernorm", "post_attention_layernorm")))
    return head(m, pre_norm_layers(m, x, mixer, ffn))


def names(mixer: str) -> dict[str, str]:
    """The names that Megatron gives a layer's matrices."""
    return {
        "self_attn.qkv_proj": f"{mixer}.query_key_value",
        "self_attn.o_proj": f"{mixer}.dense",
        "mlp.up_proj": "mlp.dense_h_to_4h",
        "mlp.down_proj": "mlp.dense_4h_to_h",
    }


FAMILY = Family(
    forward,
    defaults={"vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 44}
    | {"num_attention_heads": 64, "head_dim": None, "max_position_embeddings": 2048, "hidden_act": "gelu"}
    | {"layer_norm_eps": 1e-5, "tie_word_embeddings": False, "use_parallel_residual": True, "attention_bias": True}
    | {"rotary_emb_base": 10000.0, "rotary_pct": 0.25},
    inert=("is_decoder",),
    keys={"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"},
    norms=LAYER_NORM,
    names=names("attention") | {"embed_tokens": "embed_in", "norm": "final_layer_norm"},
    bodies=("gpt_neox.", ""),
    heads=("embed_out", "lm_head"),
    inert_tensors=(r"(gpt_neox\.)?layers\.\d+\.attention\.(masked_)?bias",),
    gguf=Gguf(
        keys={"use_parallel_residual": "use_parallel_residual"},
        defaults={"hidden_act": "gelu_pytorch_tanh"},
        head="required",
        partial_rope=True,
    ),
)
