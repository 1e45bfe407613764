"""OPT: learned positions from the third row, and LayerNorm before each block or after each sum."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import embedding, head, norm, positioned
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, None, shape=even_heads(m), bias=m.config.flag("enable_bias"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return plain_ffn(m, x, bias=m.config.flag("enable_bias"))


def forward(m: Builder) -> TracedTensor:
    c = m.config
    if c.size("word_embed_proj_dim", m.hidden) != m.hidden:
        raise c.invalid("word_embed_proj_dim", f"the width of {m.hidden}: no unit projects the embedding")
    before, gains = c.flag("do_layer_norm_before"), c.flag("layer_norm_elementwise_affine")
    x = positioned(m, embedding(m), offset=2)
    for _ in m.layers():
        for block, name in ((mixer, "input_layernorm"), (ffn, "post_attention_layernorm")):
            role = name if gains else None
            x = x + block(m, norm(m, x, role)) if before else norm(m, x + block(m, x), role)
    if before and not c.flag("_remove_final_layer_norm"):
        x = norm(m, x, "norm" if gains else None)
    return head(m, x)


FAMILY = Family(
    forward,
    defaults={"vocab_size": 50272, "hidden_size": 768, "ffn_dim": 3072, "num_hidden_layers": 12}
    | {"num_attention_heads": 12, "max_position_embeddings": 2048, "activation_function": "relu", "enable_bias": True}
    | {"do_layer_norm_before": True, "_remove_final_layer_norm": False, "layer_norm_elementwise_affine": True}
    | {"word_embed_proj_dim": None, "tie_word_embeddings": True},
    inert=("layerdrop", "init_std"),
    keys={"intermediate_size": "ffn_dim", "hidden_act": "activation_function"},
    norms=Norms("layer", 1e-5, bias=True),
    names={"input_layernorm": "self_attn_layer_norm", "post_attention_layernorm": "final_layer_norm"}
    | {"self_attn.o_proj": "self_attn.out_proj", "mlp.up_proj": "fc1", "mlp.down_proj": "fc2"}
    | {"norm": "final_layer_norm"},
    bodies=("model.decoder.", "decoder."),
)
