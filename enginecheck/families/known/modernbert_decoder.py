"""Ettin's decoders: ModernBERT with a causal mask, and Q, K and V apart."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type
from enginecheck.families.blocks.rope import by_layer_type
from enginecheck.families.blocks.stream import embedding, head
from enginecheck.families.builder import Builder
from enginecheck.families.config import ConfigError
from enginecheck.families.encoders import modernbert
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = m.config, even_heads(m)
    every = c.size("global_attn_every_n_layers") if c.get("layer_types") is None else 1
    kind = layer_type(m, SLIDING if m.layer % every else FULL)
    if c.given("head_dim") and c.size("head_dim", h.size) != h.size:
        raise c.invalid("head_dim", f"the width of a head, {h.size}")
    thetas = {FULL: c.get("global_rope_theta"), SLIDING: c.get("local_rope_theta")}
    rotary = by_layer_type(m, kind, h.size, thetas, scaled=(FULL, SLIDING))
    window = None
    if kind == SLIDING:
        window = c.size("sliding_window") if c.given("sliding_window") else c.count("local_attention", least=2) // 2
    return attention(m, x, rotary, shape=h, bias=c.flag("attention_bias"), window=window)


def forward(m: Builder) -> TracedTensor:
    c, layer_norm = m.config, modernbert.layer_norm
    x = layer_norm(m, embedding(m), "embed_norm")
    for layer in m.layers():
        x = x + mixer(m, layer_norm(m, x, "input_layernorm") if layer else x)
        x = x + gated_ffn(m, layer_norm(m, x, "post_attention_layernorm"), bias=c.flag("mlp_bias"), fused=True)
    x = layer_norm(m, x, "norm")
    if m.task != GENERATE:
        raise ConfigError("architectures", "only the class of this family that generates is known")
    x = m.linear(x, "//lm_head.dense", m.hidden, c.flag("classifier_bias"))
    x = layer_norm(m, x.activate(activation(m, "classifier_activation")), "//lm_head.norm")
    return head(m, x, bias=c.flag("decoder_bias"))


FAMILY = Family(
    forward,
    defaults={key: value for key, value in modernbert.FAMILY.defaults.items() if key != "classifier_pooling"},
    inert=("initializer_cutoff_factor", "sliding_window"),
    keys=modernbert.FAMILY.keys,
    norms=modernbert.NORMS,
    names={**modernbert.FAMILY.names, **{f"self_attn.{n}_proj": f"attn.{n}_proj" for n in "qkv"}},
    heads=modernbert.FAMILY.heads,
)
