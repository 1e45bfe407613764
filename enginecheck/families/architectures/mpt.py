"""The GGUF architecture `mpt`, which has what transformers leaves out: biases, positions, and norms on Q and K."""

from enginecheck.families.blocks.attention import heads, mask
from enginecheck.families.blocks.classic import alibi_slopes, stacked_qkv, stored_norm
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, positioned
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = m.config, heads(m)
    clip, steepest = c.number("clip_qkv"), c.number("alibi_bias_max")
    q, k, v = (part(x).clamp(-clip, clip) if clip > 0 else part(x) for part in stacked_qkv(m, bias=None))
    if m.has("self_attn.q_norm.weight"):
        q, k = stored_norm(m, q, "self_attn.q_norm"), stored_norm(m, k, "self_attn.k_norm")
    slopes = [slope ** (steepest / 8) for slope in alibi_slopes(m)] if steepest > 0 else ()
    y = q.split_heads(h.q).attend(k.split_heads(h.kv), v.split_heads(h.kv), mask=mask(m), slopes=slopes)
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden)


def forward(m: Builder) -> TracedTensor:
    x = positioned(m, embedding(m)) if m.has("embed_positions.weight") else embedding(m)
    for _ in m.layers():
        x = x + mixer(m, stored_norm(m, x, "input_layernorm"))
        x = x + plain_ffn(m, stored_norm(m, x, "post_attention_layernorm"), function="gelu_tanh", scales=False)
    return head(m, stored_norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults={},
    norms=LAYER_NORM,
    gguf=Gguf(
        keys={"clip_qkv": "attention.clamp_kqv", "alibi_bias_max": "attention.max_alibi_bias"},
        defaults={"clip_qkv": 0.0, "alibi_bias_max": 0.0},
        optional_biases=("self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
    ),
)
ARCHITECTURE = Architecture("mpt", "mpt", family=FAMILY)
