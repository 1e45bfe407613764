"""Nomic BERT: BERT with rope in place of learned positions, a gated FFN, and no biases in its layers."""

from dataclasses import replace

from enginecheck.families.blocks import ranking
from enginecheck.families.blocks.attention import HeadSizes, attention
from enginecheck.families.blocks.encoder import even_sizes, layers, summed_embeddings, task_head
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import head_size, rope
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.encoders import bert
from enginecheck.families.family import Gguf
from enginecheck.program import TracedTensor
from enginecheck.program.task import ANSWER


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    count = m.config.size("num_attention_heads")
    h = even_sizes(m) if m.gguf else HeadSizes(count, count, head_size(m))
    return attention(m, x, rope(m), shape=h, fused="stacked")


def forward(m: Builder) -> TracedTensor:
    if m.task == ANSWER:
        raise m.config.invalid("architectures", "a class that transformers has")
    x = norm(m, summed_embeddings(m, m.hidden, positions=False), "embed_norm")
    x = layers(m, x, mixer, lambda m, x: gated_ffn(m, x, scales=False))
    if m.gguf:
        return ranking.gguf_head(m, x, ())
    return task_head(m, x, bert.classify, lambda m, x: bert.fill(m, x, norm_name="layer_norm"))


FAMILY = replace(
    bert.FAMILY,
    forward=forward,
    pretraining=None,
    defaults=bert.BASE
    | {"vocab_size": 30528, "hidden_act": "silu", "max_position_embeddings": 2048, "type_vocab_size": 2}
    | {"head_dim": None, "rope_theta": 1000.0},
    names=bert.EMBEDDINGS
    | {"layers": "encoder.layers", "embed_norm": "emb_ln", "attention_norm": "norm1", "ffn_output_norm": "norm2"}
    | {"self_attn.qkv_proj": "attn.Wqkv", "self_attn.o_proj": "attn.out_proj"}
    | {"mlp.up_proj": "mlp.fc11", "mlp.gate_proj": "mlp.fc12", "mlp.down_proj": "mlp.fc2"},
    bodies=("", "nomic_bert."),
    inert_tensors=(r".*inv_freq",),
    gguf=Gguf(keys=ranking.KEYS, defaults=ranking.DEFAULTS, optional_biases=("self_attn.o_proj",)),
)
