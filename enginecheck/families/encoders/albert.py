"""ALBERT: BERT with a narrow embedding, whose layers share the weights of a few groups."""

from dataclasses import replace

from enginecheck.families.blocks.encoder import class_logits, dense, embeddings, layer, task_head, word_logits
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import MOST_LAYERS, Builder
from enginecheck.families.encoders import bert
from enginecheck.program import TracedTensor


def classify(m: Builder, x: TracedTensor) -> TracedTensor:
    return class_logits(m, dense(m, x.pool("first"), "pooler", "tanh"))


def fill(m: Builder, x: TracedTensor) -> TracedTensor:
    x = dense(m, x, "//predictions.dense", activation(m), m.config.size("embedding_size"))
    return word_logits(m, norm(m, x, "//predictions.LayerNorm"), "//predictions.bias")


def forward(m: Builder) -> TracedTensor:
    c = m.config
    groups, inner = c.size("num_hidden_groups"), c.size("inner_group_num")
    if inner * m.depth > MOST_LAYERS:
        raise c.invalid("inner_group_num", f"at most {MOST_LAYERS // m.depth}")
    x = m.linear(embeddings(m, c.size("embedding_size")), "encoder.embedding_hidden_mapping_in", m.hidden, bias=True)
    for number in m.layers():
        for part in range(inner):
            m.stored_layer = f"{int(number / (m.depth / groups))}.albert_layers.{part}"
            x = layer(m, x)
    return task_head(m, x, classify, fill)


FAMILY = replace(
    bert.FAMILY,
    forward=forward,
    defaults=bert.BASE
    | {"vocab_size": 30000, "embedding_size": 128, "hidden_size": 4096, "num_attention_heads": 64}
    | {"intermediate_size": 16384, "hidden_act": "gelu_new", "type_vocab_size": 2}
    | {"num_hidden_groups": 1, "inner_group_num": 1},
    inert=(*bert.FAMILY.inert, "classifier_dropout_prob"),
    names=bert.EMBEDDINGS
    | {f"self_attn.{name[0]}_proj": f"attention.{name}" for name in ("query", "key", "value")}
    | {"layers": "encoder.albert_layer_groups", "self_attn.o_proj": "attention.dense"}
    | {"attention_norm": "attention.LayerNorm", "ffn_output_norm": "full_layer_layer_norm"}
    | {"mlp.up_proj": "ffn", "mlp.down_proj": "ffn_output"},
    bodies=("albert.", ""),
    heads=("predictions.decoder",),
    gguf=None,
)
