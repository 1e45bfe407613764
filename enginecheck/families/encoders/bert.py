"""BERT: learned positions, token types, attention without a mask, and a LayerNorm after each residual add."""

from enginecheck.families.blocks import ranking
from enginecheck.families.blocks.encoder import class_logits, dense, embeddings, layers, task_head, word_logits
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import LAYER_NORM, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor
from enginecheck.program.task import EMBED, FILL


def classify(m: Builder, x: TracedTensor) -> TracedTensor:
    return class_logits(m, dense(m, x.pool("first"), "pooler.dense", "tanh"))


def fill(m: Builder, x: TracedTensor, width: int | None = None, norm_name: str = "LayerNorm") -> TracedTensor:
    x = dense(m, x, "//cls.predictions.transform.dense", activation(m), width)
    return word_logits(m, norm(m, x, f"//cls.predictions.transform.{norm_name}"), "//cls.predictions.bias")


def forward(m: Builder) -> TracedTensor:
    x = layers(m, embeddings(m))
    return ranking.gguf_head(m, x, ("cls.weight", "cls.bias")) if m.gguf else task_head(m, x, classify, fill)


BASE = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "intermediate_size": 3072,
    "hidden_act": "gelu",
    "max_position_embeddings": 512,
    "layer_norm_eps": 1e-12,
    "tie_word_embeddings": True,
}
EMBEDDINGS = {
    "embed_tokens": "embeddings.word_embeddings",
    "embed_positions": "embeddings.position_embeddings",
    "embed_types": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
}
NAMES = EMBEDDINGS | {
    "layers": "encoder.layer",
    "self_attn.q_proj": "attention.self.query",
    "self_attn.k_proj": "attention.self.key",
    "self_attn.v_proj": "attention.self.value",
    "self_attn.o_proj": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "ffn_output_norm": "output.LayerNorm",
}

FAMILY = Family(
    forward,
    task=EMBED,
    pretraining=FILL,
    defaults=BASE | {"type_vocab_size": 2, "is_decoder": False, "add_cross_attention": False},
    inert=("hidden_dropout_prob", "attention_probs_dropout_prob", "gradient_checkpointing", "num_labels"),
    norms=LAYER_NORM,
    names=NAMES,
    bodies=("bert.", ""),
    heads=("cls.predictions.decoder",),
    inert_tensors=(r"(\w+\.)?embeddings\.token_type_ids",),
    gguf=Gguf(
        keys=ranking.KEYS,
        defaults=ranking.DEFAULTS | {"hidden_act": "gelu_new"},
        optional_biases=("self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
    ),
)
