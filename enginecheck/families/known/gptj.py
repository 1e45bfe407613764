"""GPT-J: parallel blocks under one norm, rope on adjacent pairs of a head's first values, and a bias on the logits."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.rope import Rotary
from enginecheck.families.blocks.stream import Sublayer, embedding, head, parallel_layers
from enginecheck.families.builder import Builder
from enginecheck.families.known import gpt2
from enginecheck.program import Rope, TracedTensor


def fixed_rope(m: Builder) -> Rotary:
    dims, size = m.config.size("rotary_dim"), even_heads(m).size
    if dims % 2 or dims > size:
        raise m.config.invalid("rotary_dim", f"even, and at most the head size of {size}")
    return Rotary(Rope(dims, 10000.0, adjacent=True))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, fixed_rope(m), shape=even_heads(m))


def forward(m: Builder, mixer: Sublayer = mixer) -> TracedTensor:
    return head(m, parallel_layers(m, embedding(m), mixer, gpt2.ffn), bias=True)


FAMILY = replace(
    gpt2.FAMILY,
    forward=forward,
    defaults=gpt2.BASE
    | {"vocab_size": 50400, "n_positions": 2048, "n_embd": 4096, "n_layer": 28, "n_head": 16}
    | {"rotary_dim": 64, "tie_word_embeddings": False},
    inert=(),
    names={**gpt2.FAMILY.names, "self_attn": "attn", "self_attn.o_proj": "attn.out_proj"}
    | {"mlp.up_proj": "mlp.fc_in", "mlp.down_proj": "mlp.fc_out"},
    transposed=False,
    gguf=None,
)
