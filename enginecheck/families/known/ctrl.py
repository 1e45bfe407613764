"""CTRL: a scaled embedding plus sinusoids, LayerNorm, a plain ReLU FFN, and biases everywhere."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.stream import LAYER_NORM, embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import gpt2
from enginecheck.program import TracedTensor

_INNER = Norms("layer", 1e-6, bias=True)  # only the final norm has the config's epsilon


def forward(m: Builder) -> TracedTensor:
    sinusoids = m.tracer.node("sinusoids", shape=(m.limit, m.hidden))
    x = embedding(m, m.hidden**0.5) + m.ids.positions().embed(sinusoids)
    for _ in m.layers():
        x = x + attention(m, norm(m, x, "layernorm1", _INNER), None, shape=even_heads(m), bias=True)
        x = x + plain_ffn(m, norm(m, x, "layernorm2", _INNER), function="relu", bias=True)
    return head(m, norm(m, x, "layernorm"), bias=True)


FAMILY = Family(
    forward,
    defaults={"vocab_size": 246534, "n_positions": 256, "n_embd": 1280, "dff": 8192, "n_layer": 48, "n_head": 16}
    | {"layer_norm_epsilon": 1e-6, "tie_word_embeddings": True},
    keys={"intermediate_size": "dff", "layer_norm_eps": "layer_norm_epsilon"},
    aliases=gpt2.FAMILY.aliases,
    norms=LAYER_NORM,
    names={"layers": "h", "embed_tokens": "w", "mlp.up_proj": "ffn.0", "mlp.down_proj": "ffn.2"}
    | {f"self_attn.{n}_proj": f"multi_head_attention.W{n}" for n in "qkv"}
    | {"self_attn.o_proj": "multi_head_attention.dense"},
    bodies=gpt2.FAMILY.bodies,
)
