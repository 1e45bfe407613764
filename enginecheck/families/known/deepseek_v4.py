"""DeepSeek-V4: compressed attention and experts, on several residual streams. The first layers route by token id."""

from functools import partial

from enginecheck.families.blocks import compressed, compressed_config, indexer
from enginecheck.families.blocks.compressed import linear, weight
from enginecheck.families.blocks.experts import Banks, Scoring, banks, halves, routing
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.program import TracedTensor
from enginecheck.program.gating import gated
from enginecheck.program.sparse import route_by_table, spread

_SCORINGS: dict[str, Scoring] = {"sqrtsoftplus": "sqrt-softplus", "sigmoid": "sigmoid"}


def _banks(m: Builder, count: int, width: int) -> Banks:
    if m.gguf:
        return banks(m, width)
    if m.has("mlp.experts.gate_up_proj"):
        both = m.weight("mlp.experts.gate_up_proj", count, 2 * width, m.hidden)
        return *halves(both), m.weight("mlp.experts.down_proj", count, m.hidden, width)
    gate, up = (m.stack("ffn.experts", count, f"{name}.weight", width, m.hidden) for name in ("w1", "w3"))
    return gate, up, m.stack("ffn.experts", count, "w2.weight", m.hidden, width)


def _limits(m: Builder) -> list[float | None]:
    """The clamps of the routed experts and of the shared one."""
    if m.gguf:
        return [compressed_config.stored_limit(m, shared) for shared in (False, True)]
    return [m.config.number("swiglu_limit", least=0)] * 2


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    count, width, scoring = c.size("num_experts"), c.size("moe_intermediate_size"), c.text("scoring_func")
    if scoring not in _SCORINGS:
        m.refuse("ffn.unknown", f"routing by {scoring[:40]!r}", "scoring_func")
    scale, limits, shared_width = c.number("routed_scaling_factor"), _limits(m), width
    if m.gguf:
        scale, shared_width = scale or 1.0, width * c.size("n_shared_experts")
        if m.has("ffn.gate.bias_vl"):  # for the rows of pictures
            m.inert[m.name("ffn.gate.bias_vl")] = (count,)
    normalize = not m.gguf or c.flag("norm_topk_prob")
    how = routing(m, _SCORINGS.get(scoring, "sigmoid"), normalize=normalize, eps=1e-20, scale=scale)
    logits, bias = linear(m, x, "ffn.gate", count), c.flag("mlp_bias")
    if compressed_config.is_hashed(m):
        weights = route_by_table(logits, how, m.ids, weight(m, "ffn.gate.tid2eid", m.vocabulary, how.top))
    else:
        weights = logits.route(how, weight(m, "ffn.gate.bias", count))
    gate, up = (linear(m, x, f"ffn.shared_experts.{name}", shared_width, bias) for name in ("w1", "w3"))
    shared = gated(gate, up, activation(m), limits[1])
    routed = x.experts(weights, _banks(m, count, width), activation=activation(m), limit=limits[0])
    return routed + linear(m, shared, "ffn.shared_experts.w2", m.hidden, bias)


def forward(m: Builder) -> TracedTensor:
    ropes = compressed_config.ropes(m)
    if m.gguf:
        compressed_config.require_loadable(m)
    released = not m.gguf and (m.has("//embed.weight") or not (m.body or m.has("embed_tokens.weight")))
    x = m.ids.embed(m.weight("//embed.weight", m.vocabulary, m.hidden)) if released else embedding(m)
    streams = spread(x, m.config.size("hc_mult"))
    for _ in m.layers():
        runs = compressed_config.runs(m)
        streams = compressed.connected(
            m, streams, "attn", partial(compressed.attention, rope=ropes[bool(runs)], runs=runs)
        )
        streams = compressed.connected(m, streams, "ffn", ffn)
    return head(m, norm(m, compressed.collapsed(m, streams), "norm"))


_COMPRESSOR = {"wkv": "kv", "wgate": "gate", "ape": "ape.weight", "norm": "norm"}
_CONNECTION = ("fn", "base", "scale")
GGUF = Gguf(
    keys={"routed_scaling_factor": "expert_weights_scale", "norm_topk_prob": "expert_weights_norm"}
    | {"n_shared_experts": "expert_shared_count", "expert_gating_func": "expert_gating_func"}
    | {"swiglu_limit": "swiglu_clamp_exp", "shared_limit": "swiglu_clamp_shexp", "num_hash_layers": "hash_layer_count"}
    | {"o_groups": "attention.output_group_count", "o_lora_rank": "attention.output_lora_rank"}
    | {"compress_ratios": "attention.compress_ratios", "compress_rope_theta": "attention.compress_rope_freq_base"}
    | {"hc_mult": "hyper_connection.count", "hc_eps": "hyper_connection.epsilon"}
    | {"hc_sinkhorn_iters": "hyper_connection.sinkhorn_iterations", **indexer.GGUF_KEYS},
    inert=("embedding_length_out", "feed_forward_length"),
    names={"//output": "output", "embed": "token_embd", "attn.attn_sink": "attn_sinks.weight"}
    | {"attn.wq_a": "attn_q_a", "attn.q_norm": "attn_q_a_norm", "attn.wq_b": "attn_q_b", "attn.wkv": "attn_kv"}
    | {"attn.kv_norm": "attn_kv_a_norm", "attn.wo_a": "attn_output_a", "attn.wo_b": "attn_output_b"}
    | {"attn.indexer.wq_b": "indexer.attn_q_b", "attn.indexer.weights_proj": "indexer.proj"}
    | {f"attn.compressor.{role}": f"attn_compressor_{name}" for role, name in _COMPRESSOR.items()}
    | {f"attn.indexer.compressor.{role}": f"indexer_compressor_{name}" for role, name in _COMPRESSOR.items()}
    | {f"hc_{block}_{part}": f"hc_{block}_{part}.weight" for block in ("attn", "ffn") for part in _CONNECTION}
    | {f"hc_head_{part}": f"output_hc_{part}.weight" for part in _CONNECTION}
    | {"ffn.gate": "ffn_gate_inp", "ffn.gate.tid2eid": "ffn_gate_tid2eid.weight"}
    | {"ffn.gate.bias": "exp_probs_b.bias", "ffn.gate.bias_vl": "exp_probs_b_vl.bias"}
    | {
        f"ffn.{module}.{role}": f"ffn_{name}_{end}"
        for module, end in (("experts", "exps"), ("shared_experts", "shexp"))
        for role, name in (("w1", "gate"), ("w2", "down"), ("w3", "up"))
    },
    head="required",
    partial_rope=True,
    draft_blocks=True,
)

FAMILY = Family(
    forward,
    defaults={"vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43, "max_position_embeddings": 1048576}
    | {"num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
    | {"sliding_window": 128, "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512}
    | {"n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "swiglu_limit": 10.0}
    | {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "hidden_act": "silu", "mlp_bias": False}
    | {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
    | {"rope_theta": 10000.0, "compress_rope_theta": 160000.0}
    | dict.fromkeys(("rope_parameters", "rope_scaling", "partial_rotary_factor", "qk_rope_head_dim"))
    | dict.fromkeys(("layer_types", "compress_ratios", "compress_rates", "compress_rate_csa", "compress_rate_hca"))
    | dict.fromkeys(("mlp_layer_types", "num_hash_layers")),
    inert=(
        *("num_key_value_heads", "n_shared_experts", "norm_topk_prob", "attention_bias", "router_jitter_noise"),
        *("num_nextn_predict_layers", "expert_dtype"),
    ),
    keys={"num_experts": "n_routed_experts"},
    aliases={"num_local_experts": "n_routed_experts", "intermediate_size": "moe_intermediate_size"},
    bodies=("", "model."),
    more_bodies=(),
    heads=("head", "lm_head"),
    more_heads=("model.lm_head",),
    left_out={r"mtp\.": "the draft (MTP) head"},
    gguf=GGUF,
)
