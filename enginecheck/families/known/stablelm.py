"""StableLM: Llama with LayerNorm and rope on part of a head. It may have parallel blocks, and a norm for each head."""

from enginecheck.families.blocks.attention import mask, projections
from enginecheck.families.blocks.classic import even_heads, partial_rope
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, epsilon, head, parallel_layers, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.program import TracedTensor


def each_head_normed(m: Builder, x: TracedTensor, name: str) -> TracedTensor:
    gains = m.stack(f"self_attn.{name}_layernorm.norms", x.size(-2), "weight", x.size())
    return x.layer_norm(gains, None, epsilon(m))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    h, rotary = even_heads(m, c.size("num_key_value_heads")), partial_rope(m)
    parts = projections(m, h, bias=c.flag("use_qkv_bias"))
    q, k, v = (part(x).split_heads(count) for part, count in zip(parts, (h.q, h.kv, h.kv), strict=True))
    if c.flag("qk_layernorm"):
        q, k = each_head_normed(m, q, "q"), each_head_normed(m, k, "k")
    if rotary:
        q, k = rotary(q), rotary(k)
    return m.linear(q.attend(k, v, mask=mask(m)).merge_heads(), "self_attn.o_proj", m.hidden)


def forward(m: Builder) -> TracedTensor:
    layers = parallel_layers if m.config.flag("use_parallel_residual") else pre_norm_layers
    return head(m, layers(m, embedding(m), mixer, gated_ffn))


FAMILY = Family(
    forward,
    defaults={"vocab_size": 50304, "hidden_size": 2560, "intermediate_size": 6912, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": None, "max_position_embeddings": 4096}
    | {"hidden_act": "silu", "layer_norm_eps": 1e-5, "partial_rotary_factor": 0.25, "tie_word_embeddings": False}
    | {"use_qkv_bias": False, "qk_layernorm": False, "use_parallel_residual": False},
    norms=LAYER_NORM,
)
