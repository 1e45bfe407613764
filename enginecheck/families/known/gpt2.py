"""GPT-2: learned positions, LayerNorm, a plain FFN, biases everywhere, and matrices stored [in, out]."""

from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import LAYER_NORM, Sublayer, embedding, head, positioned, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor


def require_qkv_bias(m: Builder) -> None:
    """llama.cpp goes by what is stored in most architectures, and does not load this one without the bias."""
    if m.gguf:
        h = heads(m)
        m.inert[m.name("self_attn.qkv_proj.bias")] = ((h.q + 2 * h.kv) * h.size,)


def refuse_cross_attention(m: Builder) -> None:
    if m.config.flag("add_cross_attention"):
        m.refuse("attention.unknown", "cross-attention to an encoder", "add_cross_attention")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = m.config, heads(m) if m.gguf else even_heads(m)
    refuse_cross_attention(m)
    require_qkv_bias(m)
    scale = h.size**-0.5 if c.flag("scale_attn_weights") else 1.0
    if c.flag("scale_attn_by_inverse_layer_idx"):
        scale /= m.layer + 1
    return attention(m, x, None, shape=h, bias=True, fused="stacked", scale=scale)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, width=m.config.size("intermediate_size", 4 * m.hidden), bias=True, scales=False)


def forward(m: Builder, mixer: Sublayer = mixer) -> TracedTensor:
    return head(m, pre_norm_layers(m, positioned(m, embedding(m)), mixer, ffn))


BASE = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_inner": None} | {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "tie_word_embeddings": True,
}

FAMILY = Family(
    forward,
    defaults=BASE
    | {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    inert=(
        "reorder_and_upcast_attn",
        "summary_type",
        "summary_use_proj",
        "summary_activation",
        "summary_proj_to_labels",
    ),
    keys={"intermediate_size": "n_inner", "hidden_act": "activation_function", "layer_norm_eps": "layer_norm_epsilon"},
    aliases={"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
    | {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    norms=LAYER_NORM,
    names={"layers": "h", "embed_tokens": "wte", "embed_positions": "wpe", "norm": "ln_f"}
    | {"input_layernorm": "ln_1", "self_attn.qkv_proj": "attn.c_attn", "self_attn.o_proj": "attn.c_proj"}
    | {"post_attention_layernorm": "ln_2", "mlp.up_proj": "mlp.c_fc", "mlp.down_proj": "mlp.c_proj"},
    bodies=("transformer.", ""),
    transposed=True,
    inert_tensors=(r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias",),
    gguf=Gguf(optional_biases=("//output",)),
)
