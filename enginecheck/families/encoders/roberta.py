"""RoBERTa: BERT whose positions start after the padding id and skip it, with heads of its own."""

from dataclasses import replace

from enginecheck.families.blocks.encoder import class_logits, dense, embeddings, layers, task_head, word_logits
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.encoders import bert
from enginecheck.program import TracedTensor


def classify(m: Builder, x: TracedTensor, function: str = "tanh") -> TracedTensor:
    return class_logits(m, dense(m, x.pool("first"), "//classifier.dense", function), "//classifier.out_proj")


def fill(m: Builder, x: TracedTensor) -> TracedTensor:
    return word_logits(m, norm(m, dense(m, x, "//lm_head.dense", "gelu"), "//lm_head.layer_norm"), "//lm_head.bias")


def forward(m: Builder) -> TracedTensor:
    return task_head(m, layers(m, embeddings(m, padding=m.config.count("pad_token_id"))), classify, fill)


FAMILY = replace(
    bert.FAMILY,
    forward=forward,
    pretraining=None,
    defaults={**bert.FAMILY.defaults, "vocab_size": 50265, "pad_token_id": 1},
    bodies=("roberta.", ""),
    heads=("lm_head.decoder",),
    gguf=None,
)
