"""The heads that encoders and decoders share."""

from collections.abc import Mapping

from enginecheck.families.blocks.pooling import check_pipeline, sentence_embedding
from enginecheck.families.builder import Builder
from enginecheck.families.classes import declared
from enginecheck.program import TracedTensor
from enginecheck.program.task import ANSWER, CLASSIFY, EMBED

_NAMED_CLASSIFIER = ("biogpt", "bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neo", "gpt_neox", "mpt")


def label_count(m: Builder) -> int:
    """The number of classes. `num_labels` overrides the length of `id2label`."""
    c = m.config
    labels = c.get("id2label") if c.given("id2label") else None
    if labels is not None and not (isinstance(labels, Mapping) and labels):
        raise c.invalid("id2label", "an object with a name for each class")
    count = len(labels) if labels else 2
    return c.size("num_labels", count) if c.given("num_labels") else count


def span_logits(m: Builder, x: TracedTensor, role: str = "//qa_outputs") -> TracedTensor:
    """For each token, a logit for the answer's start and one for its end."""
    return m.linear(x, role, 2, bias=True)


def decoder_head(m: Builder, x: TracedTensor) -> TracedTensor:
    """What follows the final norm of a decoder that does not generate."""
    c = m.config
    if m.task == EMBED:
        generates = declared(c.values).name.endswith("ForCausalLM") and c.values.get("is_causal", True)
        return sentence_embedding(m, x, "last" if generates else "all")
    check_pipeline(m)
    if m.task == ANSWER:
        return span_logits(m, x)
    if m.task == CLASSIFY:
        return m.linear(x.pool("last"), "//score", label_count(m))
    if c.values.get("model_type") in _NAMED_CLASSIFIER:
        return m.linear(x, "//classifier", label_count(m), bias=True)
    bias = not c.given("token_classification_bias") or c.flag("token_classification_bias")
    return m.linear(x, "//score", label_count(m), bias)
