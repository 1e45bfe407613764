"""The head that llama.cpp puts on an encoder to classify or rerank."""

from enginecheck.families.blocks.pooling import sentence_embedding
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.program import Graph, TracedTensor
from enginecheck.program.task import CLASSIFY

KEYS: dict[str, str | None] = {
    "labels": "classifier.output_labels",
    "classifier_pooling": "classifier.pooling_type",
    "classifier_activation": "classifier.activation",
}
DEFAULTS = {"labels": ["score"], "classifier_pooling": 2, "classifier_activation": "tanh"}
_MEAN = 1


def gguf_head(m: Builder, x: TracedTensor, parts: tuple[str, ...]) -> TracedTensor:
    """Scores or an embedding. `parts` are the tensors of the first layer, `cls`, that the architecture may have."""
    c = m.config
    count, function = len(c.items("labels")) or 1, c.text("classifier_activation")
    pooled = x.pool("all" if c.count("classifier_pooling") == _MEAN else "first")
    if function not in ("gelu", "silu", "tanh"):
        raise c.invalid("classifier_activation", "gelu, silu or tanh")
    c.count("pooling_type")
    if "cls.weight" in parts and m.has("cls.weight"):
        bias = m.optional("cls.bias", m.hidden) if "cls.bias" in parts else None
        pooled = pooled.linear(m.weight("cls.weight", m.hidden, m.hidden), bias).activate(function)
        pooled = norm(m, pooled, "cls.norm") if "cls.norm.weight" in parts and m.has("cls.norm.weight") else pooled
    # Quantising a file stores a matrix of one row as a vector.
    flat = count == 1 and m.has("cls.output.weight") and len(m.tensors["cls.output.weight"].shape) == 1
    weight = m.weight("cls.output.weight", *[count] * (not flat), m.hidden).reshape(count, m.hidden)
    scores = pooled.linear(weight, m.optional("cls.output.bias", count))
    if m.task == CLASSIFY and parts:
        return scores
    if parts:
        m.inert |= {name: tuple(map(int, shape)) for name, shape in Graph(scores).weights.items() if _is_head(m, name)}
    return sentence_embedding(m, x)


def _is_head(m: Builder, name: str) -> bool:
    return name.startswith("cls.") and name in m.tensors
