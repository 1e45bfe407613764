"""Granite: Llama with factors on the embedding, the scores, each block's output and the logits."""

from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import Sublayer, embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def factor(m: Builder, key: str, unset: float = 1.0) -> float:
    """In GGUF, 0 means that there is none."""
    value = m.config.number(key)
    return value or unset if m.gguf else value


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, rotary = m.config, rope(m)
    scale = factor(m, "attention_multiplier", heads(m).size ** -0.5)
    has_rope = not m.gguf or c.flag("use_rope")
    return attention(m, x, rotary if has_rope else None, bias=c.flag("attention_bias"), scale=scale)


def forward(m: Builder, mixer: Sublayer = mixer, ffn: Sublayer = llama.ffn) -> TracedTensor:
    x, residual = embedding(m, factor(m, "embedding_multiplier")), factor(m, "residual_multiplier")
    for _ in m.layers():
        x = x + mixer(m, norm(m, x, "input_layernorm")) * residual
        x = x + ffn(m, norm(m, x, "post_attention_layernorm")) * residual
    return head(m, norm(m, x, "norm"), scale=1 / m.config.positive("logits_scaling"))


_OPTIONAL = {
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "attention_multiplier": "attention.scale",
}

GGUF = Gguf(
    keys=_OPTIONAL | {"logits_scaling": "logit_scale", "use_rope": "rope.scaling.finetuned"},
    defaults={**dict.fromkeys(_OPTIONAL, 0.0), "use_rope": True},
    inert=("expert_shared_feed_forward_length",),  # only a layer with experts has a shared one
    optional_biases=("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    permuted=True,
    rope_factors="either",
)
FAMILY = Family(
    forward,
    defaults={**llama.FAMILY.defaults, **dict.fromkeys((*_OPTIONAL, "logits_scaling"), 1.0)},
    gguf=GGUF,
)
