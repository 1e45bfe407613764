"""DeepSeek-V4's attention and hyper-connections, under the names of its releases or those of transformers' modules."""

from collections.abc import Callable
from typing import NamedTuple

from enginecheck.families.blocks import indexer
from enginecheck.families.blocks.attention import mask
from enginecheck.families.blocks.experts import stored_as
from enginecheck.families.blocks.stream import epsilon
from enginecheck.families.builder import Builder, Projection
from enginecheck.program import Rope, TracedTensor, sparse

MOST_ITERATIONS = 10_000

# transformers renames each piece of a name as it loads it, and also takes the result.
_IN_MEMORY = {
    **{"attn": "self_attn", "ffn": "mlp", "attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"},
    **{f"hc_{block}_{part}": f"{block}_hc.{part}" for block in ("attn", "ffn") for part in ("fn", "base", "scale")},
    **{"wq_a": "q_a_proj", "q_norm": "q_a_norm", "wq_b": "q_b_proj", "wkv": "kv_proj", "norm": "kv_norm"},
    **{"attn_sink": "sinks", "wo_a": "o_a_proj", "wo_b": "o_b_proj", "wgate": "gate_proj", "ape": "position_bias"},
    **{"indexer": "compressor.indexer", "weights_proj": "scorer.weights_proj"},
    **{"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"},
}


def _spelled(m: Builder, released: str, saved: str, *others: str) -> str:
    """The name that is stored, or else the one to miss: save_pretrained writes a prefix, and releases have none."""
    return stored_as(m, saved if m.body else released, released, saved, *others)


def weight(m: Builder, role: str, *shape: int) -> TracedTensor:
    """A layer's tensor, by its name in a release."""
    if m.gguf:
        return m.weight(role, *shape)
    pieces = role.replace("indexer.compressor", "indexer").replace("gate.bias", "gate.e_score_correction_bias")
    in_memory = ".".join(_IN_MEMORY.get(piece, piece) for piece in pieces.split("."))
    return m.weight(_spelled(m, role, role.replace("kv_norm", "norm"), in_memory), *shape)


def linear(m: Builder, x: TracedTensor, role: str, outputs: int, bias: bool = False) -> TracedTensor:
    """`x` through a linear module."""
    matrix = weight(m, f"{role}.weight", outputs, x.size())
    return x.linear(matrix, weight(m, f"{role}.bias", outputs) if bias else None)


def _norm(m: Builder, x: TracedTensor, role: str) -> TracedTensor:
    return x.rms_norm(weight(m, f"{role}.weight", x.size()), epsilon(m))


class Runs(NamedTuple):
    """How a layer compresses its tokens. Runs that `overlap` come with an indexer."""

    ratio: int
    overlap: bool


def _compressor(m: Builder, module: str, size: int, runs: Runs) -> list[TracedTensor]:
    width = size * (1 + runs.overlap)
    shapes = dict.fromkeys(("wkv.weight", "wgate.weight"), (width, m.hidden)) | {"ape": (runs.ratio, width)}
    return [
        weight(m, f"{module}.compressor.{name}", *shape) for name, shape in {**shapes, "norm.weight": (size,)}.items()
    ]


def _entries(m: Builder, x: TracedTensor, compressor: list[TracedTensor], rope: Rope) -> TracedTensor:
    values, gates, bias, gain = compressor
    entries = sparse.compress(x.linear(values), x.linear(gates), bias, gain.size()).rms_norm(gain, epsilon(m))
    return sparse.trailing_rope(entries.split_heads(1), rope, 1 - bias.size(0))


def _picks(m: Builder, x: TracedTensor, source: TracedTensor, rope: Rope, runs: Runs) -> TracedTensor | None:
    """None where the context has no more entries than the indexer takes."""
    top, count, size = indexer.sizes(m)
    compressor = _compressor(m, "attn.indexer", size, runs)
    to_q = weight(m, "attn.indexer.wq_b.weight", count * size, source.size())
    to_weights = weight(m, "attn.indexer.weights_proj.weight", count, m.hidden)
    q = sparse.trailing_rope(source.linear(to_q).split_heads(count), rope)
    if m.context // runs.ratio > top:
        return indexer.picks(m, q, _entries(m, x, compressor, rope), x.linear(to_weights), top, runs.ratio)
    m.inert |= {each.attrs["name"]: each.attrs["shape"] for each in (*compressor, to_q, to_weights)}
    return None


def attention(m: Builder, x: TracedTensor, rope: Rope, runs: Runs | None) -> TracedTensor:
    """One block. Without `runs` it has only its window."""
    c = m.config
    count, size, groups, rank = map(c.size, ("num_attention_heads", "head_dim", "o_groups", "o_lora_rank"))
    if count * size % groups:
        raise c.invalid("o_groups", f"a divisor of the {count * size} values of all heads")
    source = _norm(m, linear(m, x, "attn.wq_a", c.size("q_lora_rank")), "attn.q_norm")
    q = linear(m, source, "attn.wq_b", count * size).split_heads(count).rms_norm(None, epsilon(m))
    kv = _norm(m, linear(m, x, "attn.wkv", size), "attn.kv_norm").split_heads(1)
    entries = _entries(m, x, _compressor(m, "attn", size, runs), rope) if runs else None
    picks = _picks(m, x, source, rope, runs) if runs and runs.overlap else None
    q, kv = sparse.trailing_rope(q, rope), sparse.trailing_rope(kv, rope)
    sinks, window = weight(m, "attn.attn_sink", count), mask(m, c.size("sliding_window"))
    y = sparse.compressed_attend(q, kv, entries, picks, sinks, size**-0.5, window, runs.ratio if runs else 1)
    grouped = weight(m, "attn.wo_a.weight", groups * rank, count * size // groups).reshape(groups, rank, -1)
    y = sparse.grouped_linear(sparse.trailing_rope(y, rope, inverse=True).merge_heads(), grouped)
    return linear(m, y, "attn.wo_b", m.hidden)


def _flattened(m: Builder, streams: TracedTensor) -> TracedTensor:
    return streams.merge_heads().rms_norm(None, epsilon(m))


def connected(
    m: Builder, streams: TracedTensor, name: str, block: Callable[[Builder, TracedTensor], TracedTensor]
) -> TracedTensor:
    """The streams after one block, "attn" or "ffn", with its norm."""
    c, count, flat = m.config, streams.size(1), _flattened(m, streams)
    eps, iterations = c.number("hc_eps", least=0), max(c.count("hc_sinkhorn_iters"), 1)
    if iterations > MOST_ITERATIONS:
        raise c.invalid("hc_sinkhorn_iters", f"at most {MOST_ITERATIONS:,}")
    rows, scales = (2 + count) * count, weight(m, f"hc_{name}_scale", 3)
    whole = Projection(weight(m, f"hc_{name}_fn", rows, flat.size()), weight(m, f"hc_{name}_base", rows))
    parts = enumerate(whole.split(count, count, count * count))
    before, after, mix = (part._replace(scale=scales.narrow(0, index, 1))(flat) for index, part in parts)
    y = block(m, _norm(m, sparse.collapse(streams, before, eps), f"{name}_norm"))
    return sparse.mix_streams(streams, y, after, mix, iterations, eps)


def collapsed(m: Builder, streams: TracedTensor) -> TracedTensor:
    """The one stream after the last layer."""
    count, flat = streams.size(1), _flattened(m, streams)
    shapes = {"fn": (count, flat.size()), "base": (count,), "scale": (1,)}
    roles = (f"hc_head_{n}" if m.gguf else _spelled(m, f"//hc_head_{n}", f"hc_head.hc_{n}") for n in shapes)
    gates = (m.weight(role, *shape) for role, shape in zip(roles, shapes.values(), strict=True))
    return sparse.collapse(streams, flat.linear(*gates), m.config.number("hc_eps", least=0))
