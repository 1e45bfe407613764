"""ELECTRA: BERT whose embedding may be narrower than its stream. Its discriminator gives one logit for each token."""

from dataclasses import replace

from enginecheck.families.blocks.encoder import class_logits, dense, embeddings, layers, task_head, word_logits
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.classes import declared
from enginecheck.families.encoders import bert, roberta
from enginecheck.program import TracedTensor
from enginecheck.program.task import TAG


def fill(m: Builder, x: TracedTensor) -> TracedTensor:
    x = dense(m, x, "//generator_predictions.dense", "gelu", m.config.size("embedding_size"))
    return word_logits(m, norm(m, x, "//generator_predictions.LayerNorm"))


def tag(m: Builder, x: TracedTensor) -> TracedTensor:
    if not declared(m.config.values).name.endswith("ForPreTraining"):
        return class_logits(m, x)
    x = dense(m, x, "//discriminator_predictions.dense", activation(m))
    return m.linear(x, "//discriminator_predictions.dense_prediction", 1, bias=True)


def forward(m: Builder) -> TracedTensor:
    x = embeddings(m, m.config.size("embedding_size"))
    if x.size() != m.hidden:
        x = m.linear(x, "embeddings_project", m.hidden, bias=True)
    else:  # Google's own checkpoints store one all the same
        m.left_out[r"(electra\.)?embeddings_project\."] = "a projection that equal widths do not use"
    return task_head(m, layers(m, x), lambda m, x: roberta.classify(m, x, "gelu"), fill, tag)


FAMILY = replace(
    bert.FAMILY,
    forward=forward,
    pretraining=TAG,
    defaults={**bert.FAMILY.defaults, "embedding_size": 128, "hidden_size": 256}
    | {"num_attention_heads": 4, "intermediate_size": 1024},
    inert=(*bert.FAMILY.inert, "summary_type", "summary_use_proj", "summary_activation"),
    bodies=("electra.", ""),
    heads=("generator_lm_head",),
    gguf=None,
)
