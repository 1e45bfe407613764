"""Qwen4: Qwen3.5 on several gated residual streams, with an indexer that picks runs of keys for the attention."""

from dataclasses import replace

from enginecheck.families.blocks import indexer
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.recurrent import delta_net
from enginecheck.families.blocks.rope import Rotary, rope
from enginecheck.families.blocks.stream import Sublayer, embedding, epsilon, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.known import qwen3_5_text
from enginecheck.program import TracedTensor, sparse


def _picks(m: Builder, x: TracedTensor, rotary: Rotary) -> TracedTensor | None:
    """None where the context has no more runs than the indexer takes."""
    c, module = m.config, "self_attn.indexer"
    count, size, budget, ratio = (c.size(f"indexer_{k}") for k in ("n_heads", "head_dim", "budget", "compress_ratio"))
    if c.size("indexer_kv_heads") != 1:
        raise c.invalid("indexer_kv_heads", "1")
    if budget % ratio:
        raise c.invalid("indexer_budget", f"a multiple of the {ratio} tokens in a run")
    if size < rotary.rope.dims:
        raise c.invalid("indexer_head_dim", f"at least the {rotary.rope.dims} values that rope turns")
    if m.context // ratio > budget // ratio and rotary.rope.scaling in ("dynamic", "longrope"):
        what = (
            f"an indexer with {rotary.rope.scaling} rope; it is idle with a --context of at most {budget + ratio - 1}"
        )
        m.refuse("attention.run-indexer", what, "indexer_budget", N=budget + ratio - 1)
    elif m.context // ratio > budget // ratio:
        to_q, to_k = m.projection(f"{module}.index_qk_proj", (count + 1) * size).split(count * size, size)
        q = rotary(norm(m, to_q(x).split_heads(count), f"{module}.q_layernorm"))
        k = norm(m, sparse.run_mean(to_k(x), ratio), f"{module}.k_layernorm").split_heads(1)
        return indexer.picks(m, q, sparse.offset_rope(k, rotary.rope, 1 - ratio), None, budget // ratio, ratio)
    shapes = {"index_qk_proj": ((count + 1) * size, m.hidden), "q_layernorm": (size,), "k_layernorm": (size,)}
    m.inert |= {m.name(f"{module}.{name}.weight"): shape for name, shape in shapes.items()}
    return None


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, rotary = m.config, rope(m, partial=True)
    key = "output_gate_type" if c.get("output_gate_type") else "hidden_act"
    if c.text(key) not in ("sigmoid", "silu"):
        raise c.invalid(key, "sigmoid or silu")
    usual = LINEAR if c.get("layer_types") is None and (m.layer + 1) % c.size("full_attention_interval") else FULL
    if layer_type(m, usual, (LINEAR, "indexed_attention", FULL)) == LINEAR:
        return delta_net(m, x, gating=c.text(key))
    return qwen3_5_text.gated_attention(m, x, rotary, _picks(m, x, rotary))


def _read(m: Builder, streams: TracedTensor, module: str) -> tuple[TracedTensor, TracedTensor]:
    """The streams' gated mean, and the normalised streams side by side."""
    count = streams.size(1)
    gain = (m.weight(f"{module}.hc_norm.weight", count * m.hidden) + 1).reshape(count, m.hidden)
    normed = streams.rms_norm(gain, epsilon(m))
    flat = normed.merge_heads()
    hidden = (m.linear(flat, f"{module}.input_mix_weight_down", m.config.size("hc_lowrank")) / count).silu()
    return sparse.gated_mean(normed, m.linear(hidden, f"{module}.input_mix_weight_up", flat.size())), flat


def forward(m: Builder, ffn: Sublayer = gated_ffn) -> TracedTensor:
    count = m.config.count("hc_count", least=2)
    streams = sparse.spread(embedding(m), count)
    for _ in m.layers():
        for module, block in (("attn_hyper_connection", mixer), ("mlp_hyper_connection", ffn)):
            x, flat = _read(m, streams, module)
            gates = m.linear(flat, f"{module}.block_inject_weight", count) / count
            streams = sparse.add_to_streams(streams, block(m, x), gates)
    return head(m, _read(m, streams, "hyper_connection_mixer")[0])


BASE = (
    qwen3_5_text.BASE
    | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "partial_rotary_factor": 1.0}
    | {"hc_count": 4, "hc_lowrank": 320, "output_gate_type": None, "indexer_budget": 2048, "indexer_compress_ratio": 4}
    | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
)

FAMILY = replace(qwen3_5_text.FAMILY, forward=forward, defaults=BASE | {"intermediate_size": 12288}, gguf=None)
