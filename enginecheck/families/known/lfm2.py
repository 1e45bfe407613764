"""LFM2: gated short convolutions, with attention in some layers."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, layer_type
from enginecheck.families.blocks.recurrent import short_conv
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor

CONV = "conv"


def attends(m: Builder) -> bool:
    c = m.config
    if m.gguf:
        return c.count("num_key_value_heads", 1) > 0
    listed = c.get("layer_types") is None and c.get("full_attn_idxs") is not None
    return m.layer in c.items("full_attn_idxs") if listed else layer_type(m, FULL, (FULL, CONV)) == FULL


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    length = c.size("conv_L_cache")
    if not attends(m):
        return short_conv(m, x, length, c.flag("conv_bias"))
    return attention(m, x, rope(m), qk_norm="head", window=c.count("sliding_window") or None if m.gguf else None)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    width = c.size("intermediate_size")
    if not m.gguf and c.flag("block_auto_adjust_ff_dim"):
        width = int(2 * width / 3)
        if multiplier := c.optional_positive("block_ffn_dim_multiplier"):
            step = c.size("block_multiple_of")
            width = -(-int(multiplier * width) // step) * step
        if not width:
            raise c.invalid("intermediate_size", "large enough to leave the FFN a width")
    return gated_ffn(m, x, width=width, function="silu")


BASE = (
    {"vocab_size": 65536, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": None, "max_position_embeddings": 128000}
    | {"rope_theta": 1e6, "norm_eps": 1e-5, "tie_word_embeddings": True}
    | {"conv_bias": False, "conv_L_cache": 3, "layer_types": None}
)

FAMILY = Family(
    decoder(mixer, ffn),
    defaults=BASE
    | {"block_multiple_of": 256, "block_ffn_dim_multiplier": 1.0, "block_auto_adjust_ff_dim": True}
    | {"full_attn_idxs": None},
    keys={"rms_norm_eps": "norm_eps"},
    aliases={"tie_embedding": "tie_word_embeddings", "block_ff_dim": "intermediate_size"},
    names={
        "norm": "embedding_norm",
        "input_layernorm": "operator_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "self_attn.out_proj",
        "self_attn.q_norm": "self_attn.q_layernorm",
        "self_attn.k_norm": "self_attn.k_layernorm",
        "mlp.gate_proj": "feed_forward.w1",
        "mlp.up_proj": "feed_forward.w3",
        "mlp.down_proj": "feed_forward.w2",
    },
    gguf=Gguf(
        keys={"conv_L_cache": "shortconv.l_cache"},
        defaults={"sliding_window": 0},
        names={"norm": "token_embd_norm", "conv": "shortconv"},
    ),
)
