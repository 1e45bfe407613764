"""MPT: ALiBi, LayerNorm, and no biases."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import alibi_slopes, even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.families.family import Family, Norms
from enginecheck.program import TracedTensor

# transformers computes this whatever the config says. MPT's own code acts on the keys.
_FIXED = {"expansion_ratio": 4, "logit_scale": None, "no_bias": True, "embedding_fraction": 1.0}
_FIXED_ATTENTION = {"attn_type": "multihead_attention", "alibi": True, "alibi_bias_max": 8} | {
    "qk_ln": False,
    "prefix_lm": False,
}


def attention_config(m: Builder) -> Config:
    defaults = {"clip_qkv": None, "softmax_scale": None, **_FIXED_ATTENTION}
    return Config(m.config.block("attn_config"), defaults, f"{m.config.path('attn_config')}.")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = attention_config(m), even_heads(m)
    clip, scale = c.number("clip_qkv", 0.0, least=0) or None, c.number("softmax_scale", h.size**-0.5)
    return attention(m, x, None, shape=h, fused="stacked", clip=clip, scale=scale, slopes=alibi_slopes(m))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, width=4 * m.hidden, function="gelu")


def forward(m: Builder) -> TracedTensor:
    m.config.count("max_seq_len", least=2)  # a table of one bias would be broadcast, and ALiBi lost
    tables = (m.config, _FIXED), (attention_config(m), _FIXED_ATTENTION)
    if ignored := [c.path(key) for c, fixed in tables for key, value in fixed.items() if c.get(key) != value]:
        m.findings.note("config.unread-keys", f"transformers does not act on {', '.join(ignored)}")
    return decoder(mixer, ffn)(m)


FAMILY = Family(
    forward,
    defaults={"vocab_size": 50368, "d_model": 2048, "n_heads": 16, "n_layers": 24, "max_seq_len": 2048}
    | {"layer_norm_epsilon": 1e-5, "attn_config": None, "tie_word_embeddings": True}
    | _FIXED,
    inert=("learned_pos_emb", "init_device", "norm_type"),
    keys={"max_position_embeddings": "max_seq_len"},
    aliases={"num_attention_heads": "n_heads", "hidden_size": "d_model", "num_hidden_layers": "n_layers"},
    norms=Norms("layer", "layer_norm_epsilon"),
    names={"layers": "blocks", "embed_tokens": "wte", "norm": "norm_f", "mlp": "ffn"}
    | {"input_layernorm": "norm_1", "post_attention_layernorm": "norm_2"}
    | {"self_attn.qkv_proj": "attn.Wqkv", "self_attn.o_proj": "attn.out_proj"},
    bodies=("transformer.", ""),
)
