"""The GGUF architecture `minimax-m3`, whose SwiGLU has fixed constants and whose dense layers come first."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import bank_factors, banks, routing, stored_scoring
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import deepseek_v3, minimax_m3_vl_text
from enginecheck.program import TracedTensor

_FUNCTION, _LIMIT = "quick_gelu", 7.0
_SIZES = {"index_n_heads": "head_count", "index_head_dim": "key_length"}
_SIZES |= {"index_block_size": "block_size", "index_topk_blocks": "top_k"}
_INDEXER_KEYS = {
    key: f"attention.indexer.{name}"
    for key, name in (_SIZES | {"index_local_blocks": "local_blocks", "indexer_types": "types"}).items()
}


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, key = m.config, "indexer_types"
    sizes, rotary = [c.size(each) for each in _SIZES], rope(m, partial=True)
    c.count("index_local_blocks")
    if c.items(key, m.depth)[m.layer] if c.get(key) is not None else m.layer >= c.count("first_k_dense_replace"):
        if c.size("index_head_dim") < rotary.rope.dims:
            raise c.invalid("index_head_dim", f"at least the {rotary.rope.dims} values that the rope turns")
        minimax_m3_vl_text.pass_over_indexer(m, *sizes)
    return attention(m, x, rotary, qk_norm="head")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if m.layer < c.count("first_k_dense_replace"):
        return gated_ffn(m, x, function=_FUNCTION, limit=_LIMIT, up_shift=1.0)
    count, width = c.size("num_experts"), c.size("moe_intermediate_size")
    scale = c.number("routed_scaling_factor") or 1.0
    how = routing(m, stored_scoring(m), normalize=c.flag("norm_topk_prob"), scale=scale)
    weights = m.linear(x, "mlp.gate", count).route(how, m.weight("mlp.gate.e_score_correction_bias", count))
    stored = banks(m, width)
    routed = x.experts(
        weights, stored, activation=_FUNCTION, limit=_LIMIT, up_shift=1.0, factors=bank_factors(m, stored)
    )
    module, width = "mlp.shared_experts", width * c.size("n_shared_experts")
    return routed + gated_ffn(m, x, module=module, width=width, function=_FUNCTION, limit=_LIMIT, up_shift=1.0)


GGUF = Gguf(
    keys=deepseek_v3.GGUF_KEYS | _INDEXER_KEYS,
    defaults=deepseek_v3.GGUF_DEFAULTS | {"indexer_types": None},
    inert=deepseek_v3.GGUF_INERT,
    names={"self_attn.indexer": "indexer"},
    counts=("moe_intermediate_size", "n_shared_experts", "expert_gating_func"),
    head="required",
    partial_rope=True,
)
FAMILY = replace(minimax_m3_vl_text.FAMILY, forward=decoder(mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("minimax-m3", "minimax_m3_vl_text", ("expert_gating_func",), FAMILY)
