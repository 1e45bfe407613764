"""The pieces of a text encoder in BERT's line: its embedding, layers with a norm after each block, and its heads."""

from enginecheck.families.blocks.attention import HeadSizes, attention, heads
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.heads import label_count, span_logits
from enginecheck.families.blocks.pooling import check_pipeline, sentence_embedding
from enginecheck.families.blocks.stream import Sublayer, norm
from enginecheck.families.builder import Builder
from enginecheck.families.config import ConfigError, GgufConfig
from enginecheck.program import Relative, TracedTensor
from enginecheck.program.task import ANSWER, CLASSIFY, EMBED, FILL, TYPES

_TYPE_COUNT = "tokenizer.ggml.token_type_count"
# What a class for pre-training or masks stores beside the encoder, and other classes pass over.
_PRETRAINING = (
    r"(cls|lm_head|predictions|sop_classifier|vocab_(transform|layer_norm|projector)|head|decoder"
    r"|(lm|mask|generator|discriminator)_predictions|generator_lm_head)\."
)


def unmask(m: Builder) -> None:
    """Let every token see every other, unless the family has `is_decoder` and the config sets it."""
    c = m.config
    m.causal = not m.gguf and c.knows("is_decoder") and c.flag("is_decoder")
    if m.gguf and c.flag("is_causal"):
        raise c.invalid("is_causal", "false in an encoder")
    if not m.causal and c.given("is_causal") and c.flag("is_causal"):
        m.refuse("attention.unknown", "a causal mask in an encoder, which only some kernels apply", "is_causal")
    if c.knows("add_cross_attention") and c.flag("add_cross_attention"):
        m.refuse("attention.unknown", "cross-attention to another encoder", "add_cross_attention")
    if c.given("position_embedding_type") and c.get("position_embedding_type") not in (None, "absolute"):
        m.refuse("attention.unknown", "relative positions that transformers no longer has", "position_embedding_type")


def word_table(m: Builder, width: int) -> TracedTensor:
    """The token embedding. If only the head for masks stores the tied pair, that serves as both."""
    role, head = "/embed_tokens.weight", f"//{m.family.heads[0]}.weight"
    shared = m.task == FILL and not m.has(role) and m.has(head) and m.config.flag("tie_word_embeddings")
    return m.weight(head if shared else role, m.vocabulary, width)


def summed_embeddings(
    m: Builder, width: int, types: bool = True, positions: bool = True, padding: int | None = None
) -> TracedTensor:
    """Each token's row, its type's and its position's. Positions that follow a `padding` id start after that id."""
    unmask(m)
    x = m.ids.embed(word_table(m, width))
    if types and (rows := _type_rows(m)):
        table = m.weight("embed_types.weight", rows, width)
        x = x + m.tracer.input(TYPES, m.ids.shape).embed(table)
    if not positions:
        return x
    table, offset = m.weight("embed_positions.weight", m.limit, width), 0 if padding is None else padding + 1
    if offset >= m.limit:
        raise m.config.invalid("max_position_embeddings", f"more than the {offset} positions that padding takes")
    m.limit -= offset
    return x + m.ids.positions(offset, skip_padding=padding is not None).embed(table)


def _type_rows(m: Builder) -> int:
    if not isinstance(m.config, GgufConfig):
        return m.config.size("type_vocab_size")
    if type(rows := m.config.metadata.get(_TYPE_COUNT)) is not int or rows < 1:
        raise ConfigError(_TYPE_COUNT, f"{_TYPE_COUNT} must be a whole number from 1")
    return rows if m.has("embed_types.weight") else 0


def even_sizes(m: Builder) -> HeadSizes:
    """Heads that divide the stream. A GGUF may state their size, and fewer KV heads."""
    h = heads(m) if m.gguf else even_heads(m)
    if h.q * h.size != m.hidden:
        raise m.config.invalid("num_attention_heads", f"as many as make heads of {h.size} fill the width of {m.hidden}")
    return h


def embeddings(m: Builder, width: int | None = None, types: bool = True, padding: int | None = None) -> TracedTensor:
    """The start of the stream."""
    return norm(m, summed_embeddings(m, width or m.hidden, types, padding=padding), "embed_norm")


def self_attention(m: Builder, x: TracedTensor, relative: Relative | None = None) -> TracedTensor:
    """Attention with biases, and without rope."""
    return attention(m, x, None, shape=even_sizes(m), bias=True, relative=relative)


def biased_ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    """A plain FFN with biases."""
    return plain_ffn(m, x, bias=True, scales=False)


def layer(m: Builder, x: TracedTensor, mixer: Sublayer = self_attention, ffn: Sublayer = biased_ffn) -> TracedTensor:
    """One layer, with a norm after each residual add."""
    x = norm(m, x + mixer(m, x), "attention_norm")
    return norm(m, x + ffn(m, x), "ffn_output_norm")


def layers(m: Builder, x: TracedTensor, mixer: Sublayer = self_attention, ffn: Sublayer = biased_ffn) -> TracedTensor:
    """All the layers."""
    for _ in m.layers():
        x = layer(m, x, mixer, ffn)
    return x


def dense(m: Builder, x: TracedTensor, role: str, function: str, width: int | None = None) -> TracedTensor:
    """A linear module with a bias, and an activation."""
    return m.linear(x, role, width or m.hidden, bias=True).activate(function)


def class_logits(m: Builder, x: TracedTensor, role: str = "//classifier") -> TracedTensor:
    """A logit for each class."""
    return m.linear(x, role, label_count(m), bias=True)


def word_logits(m: Builder, x: TracedTensor, shared_bias: str | None = None, bias: bool = True) -> TracedTensor:
    """A logit for each word. Tying joins the matrix to the embedding, and the bias to its copy, `shared_bias`."""
    head, tied, table = f"//{m.family.heads[0]}", m.config.flag("tie_word_embeddings"), word_table(m, x.size())
    weight = table if tied and not m.has(f"{head}.weight") else m.weight(f"{head}.weight", m.vocabulary, x.size())
    if tied and weight is not table:
        m.tied_copy = weight.attrs["name"], table.attrs["name"]
    role = shared_bias if shared_bias and tied and not m.has(f"{head}.bias") else f"{head}.bias"
    if shared_bias and role != shared_bias and m.has(shared_bias):
        m.inert[m.name(shared_bias)] = (m.vocabulary,)
    return x.linear(weight, m.weight(role, m.vocabulary) if bias else None)


def task_head(
    m: Builder,
    x: TracedTensor,
    classify: Sublayer,
    fill: Sublayer,
    tag: Sublayer = class_logits,
    answer: Sublayer = span_logits,
) -> TracedTensor:
    """The head for the checkpoint's task. Those that only pre-training uses are left out."""
    if not m.gguf:
        m.left_out[r"(\w+\.)?pooler\."] = "the pooler"
        m.left_out[r"cls\.seq_relationship\.|(sop_classifier|mask_predictions|lm_predictions)\."] = (
            "a pre-training head"
        )
        if m.task != FILL:
            m.left_out[_PRETRAINING] = "a pre-training head"
        if m.task == EMBED and m.pipeline:
            m.left_out[r"(classifier|pre_classifier|qa_outputs)\."] = "the head"
    if m.task == EMBED:
        return sentence_embedding(m, x)
    check_pipeline(m)
    return {CLASSIFY: classify, FILL: fill, ANSWER: answer}.get(m.task, tag)(m, x)
