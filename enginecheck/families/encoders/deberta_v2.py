"""DeBERTa v2 and v3: BERT whose scores also hold the products of queries and keys with embeddings of their distance."""

from dataclasses import replace

from enginecheck.families.blocks.attention import HeadSizes, attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.encoder import class_logits, dense, layer, summed_embeddings, task_head, word_table
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.encoders import bert
from enginecheck.program import Buckets, Relative, TracedTensor

MOST_DISTANCE = 1 << 16


def _words(m: Builder, key: str) -> list[str]:
    """A list, or a string such as "p2c|c2p"."""
    if isinstance(value := m.config.get(key), str):
        return [word.strip() for word in value.lower().split("|")]
    return [] if value is None else list(m.config.items(key))


def _buckets(m: Builder) -> Buckets:
    c = m.config
    count, distance = (c.count(key, least=-MOST_DISTANCE) for key in ("position_buckets", "max_relative_positions"))
    distance = distance if distance > 0 else c.size("max_position_embeddings")
    if distance > MOST_DISTANCE or 0 < count < 4 or count // 2 >= distance - 1:
        raise c.invalid("position_buckets", f"from 4, and under twice a distance of at most {MOST_DISTANCE}")
    return Buckets("deberta", 2 * count, distance) if count > 0 else Buckets("deberta", 2 * distance, 0)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = m.config, even_heads(m)
    h = HeadSizes(h.q, h.q, c.size("attention_head_size")) if c.given("attention_head_size") else h
    terms = {term: name for term, name in (("c2p", "k"), ("p2c", "q")) if term in _words(m, "pos_att_type")}
    relative = None
    if c.flag("relative_attention") and terms:
        buckets, kind = _buckets(m), "self_attn" if c.flag("share_att_key") else "position"
        table = m.weight("/encoder.rel_embeddings.weight", buckets.count, m.hidden)
        table = norm(m, table, "/encoder.LayerNorm") if "layer_norm" in _words(m, "norm_rel_ebd") else table
        rows = {term: m.linear(table, f"{kind}.{name}_proj", h.q * h.size, True) for term, name in terms.items()}
        keys, queries = (rows[term].split_heads(h.q) if term in rows else None for term in ("c2p", "p2c"))
        relative = Relative(buckets, None, keys, queries)
    return attention(m, x, None, shape=h, bias=True, scale=(h.size * (1 + len(terms))) ** -0.5, relative=relative)


def convolved(m: Builder, x: TracedTensor, embedded: TracedTensor) -> TracedTensor:
    c, taps = m.config, m.config.size("conv_kernel_size")
    if c.size("conv_groups") > 1 or taps % 2 == 0:
        m.refuse("mixer.unknown", "a convolution in groups, or of an even width", "conv_groups")
        return x
    weight = m.weight("/encoder.conv.conv.weight", m.hidden, m.hidden, taps).reshape(m.hidden, -1)
    y = embedded.neighbours(taps).linear(weight, m.weight("/encoder.conv.conv.bias", m.hidden))
    return norm(m, x + y.activate(activation(m, "conv_act")), "/encoder.conv.LayerNorm")


def classify(m: Builder, x: TracedTensor) -> TracedTensor:
    return class_logits(m, dense(m, x.pool("first"), "//pooler.dense", activation(m, "pooler_hidden_act")))


def fill(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.config.flag("legacy"):
        return bert.fill(m, x, m.config.size("embedding_size", m.hidden))
    head = "//lm_predictions.lm_head"
    x = norm(m, dense(m, x, f"{head}.dense", activation(m)), f"{head}.LayerNorm")
    return x.linear(word_table(m, m.hidden), m.weight(f"{head}.bias", m.vocabulary))


def forward(m: Builder) -> TracedTensor:
    c = m.config
    width, learned = c.size("embedding_size", m.hidden), c.flag("position_biased_input")
    x = summed_embeddings(m, width, c.count("type_vocab_size") > 0, learned)
    x = embedded = norm(m, x if width == m.hidden else m.linear(x, "embeddings.embed_proj", m.hidden), "embed_norm")
    for number in m.layers():
        x = layer(m, x, mixer)
        if number == 0 and c.count("conv_kernel_size", least=-1) > 0:
            x = convolved(m, x, embedded)
    if not learned:
        m.left_out[r"(deberta\.)?embeddings\.position_embeddings\."] = "positions that only pre-training uses"
    return task_head(m, x, classify, fill)


FAMILY = replace(
    bert.FAMILY,
    forward=forward,
    pretraining=None,
    defaults=bert.BASE
    | {"vocab_size": 128100, "hidden_size": 1536, "num_hidden_layers": 24, "num_attention_heads": 24}
    | {"intermediate_size": 6144, "layer_norm_eps": 1e-7, "type_vocab_size": 0, "embedding_size": None}
    | {"relative_attention": False, "max_relative_positions": -1, "position_buckets": -1, "pos_att_type": None}
    | {"position_biased_input": True, "share_att_key": False, "norm_rel_ebd": "none", "legacy": True}
    | {"conv_kernel_size": 0, "conv_groups": 1, "conv_act": "tanh", "pooler_hidden_act": "gelu"},
    inert=(*bert.FAMILY.inert, "pooler_hidden_size"),
    names=bert.NAMES
    | {f"self_attn.{name[0]}_proj": f"attention.self.{name}_proj" for name in ("query", "key", "value")}
    | {f"position.{name[0]}_proj": f"attention.self.pos_{name}_proj" for name in ("query", "key")},
    bodies=("deberta.", ""),
    inert_tensors=(r"(deberta\.)?embeddings\.\w+\._weight",),
    gguf=None,
)
