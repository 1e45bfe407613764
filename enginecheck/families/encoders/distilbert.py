"""DistilBERT: BERT without token types, under other names."""

from enginecheck.families.blocks.encoder import class_logits, dense, embeddings, layers, task_head, word_logits
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.encoders import bert
from enginecheck.families.family import Family, Norms
from enginecheck.program import TracedTensor
from enginecheck.program.task import EMBED


def classify(m: Builder, x: TracedTensor) -> TracedTensor:
    return class_logits(m, dense(m, x.pool("first"), "//pre_classifier", "relu"))


def fill(m: Builder, x: TracedTensor) -> TracedTensor:
    return word_logits(m, norm(m, dense(m, x, "//vocab_transform", activation(m)), "//vocab_layer_norm"))


FAMILY = Family(
    lambda m: task_head(m, layers(m, embeddings(m, types=False)), classify, fill),
    task=EMBED,
    defaults={"vocab_size": 30522, "max_position_embeddings": 512, "n_layers": 6, "n_heads": 12, "dim": 768}
    | {"hidden_dim": 3072, "activation": "gelu", "tie_word_embeddings": True},
    inert=("sinusoidal_pos_embds", "tie_weights_", "num_labels"),  # sinusoidal positions are stored like learned ones
    keys={"intermediate_size": "hidden_dim", "hidden_act": "activation"},
    aliases={"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"},
    norms=Norms("layer", 1e-12, bias=True),
    names=bert.EMBEDDINGS
    | {f"self_attn.{name}_proj": f"attention.{name}_lin" for name in "qkv"}
    | {"layers": "transformer.layer", "self_attn.o_proj": "attention.out_lin", "attention_norm": "sa_layer_norm"}
    | {"mlp.up_proj": "ffn.lin1", "mlp.down_proj": "ffn.lin2", "ffn_output_norm": "output_layer_norm"},
    bodies=("distilbert.", ""),
    heads=("vocab_projector",),
)
