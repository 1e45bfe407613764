"""DeepSeek-V3.2: V3 with a sparse-attention indexer. Up to `index_topk` tokens, it is dense attention."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.experts import listed_as_sparse
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.indexer import picks
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.layers import layer_type
from enginecheck.families.blocks.rope import Rotary
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor

_INDEXED = "indexed_attention"
_KEY_NORM = Norms("layer", 1e-6, bias=True)


def mixer(m: Builder, x: TracedTensor, own_indexer: bool = True, adjacent: bool = False) -> TracedTensor:
    """`adjacent` is how the indexer pairs its rope. The attention's own pairs always are."""
    c = m.config
    layer_type(m, _INDEXED, (_INDEXED, "deepseek_sparse_attention"))
    top, rank, count, size = map(c.size, ("index_topk", "q_lora_rank", "index_n_heads", "index_head_dim"))
    if not own_indexer and not m.layer:
        raise c.invalid("indexer_types", "a list that gives the first layer an indexer")

    def indexer(source: TracedTensor, rotary: Rotary) -> TracedTensor:
        if own_indexer:
            rotary = rotary._replace(rope=replace(rotary.rope, adjacent=adjacent))
            q = m.linear(source, "self_attn.indexer.wq_b", count * size).split_heads(count)
            k = norm(m, m.linear(x, "self_attn.indexer.wk", size), "self_attn.indexer.k_norm", _KEY_NORM)
            weights = m.linear(x, "self_attn.indexer.weights_proj", count)
            m.memo["picks"] = picks(m, rotary(q), rotary(k.split_heads(1)), weights, top)
        latest: TracedTensor = m.memo["picks"]
        return latest

    if own_indexer and m.context <= top:
        shapes = {"wq_b.weight": (count * size, rank), "wk.weight": (size, m.hidden)}
        shapes |= {"weights_proj.weight": (count, m.hidden)}
        for name, shape in {**shapes, "k_norm.weight": (size,), "k_norm.bias": (size,)}.items():
            m.inert[m.name(f"self_attn.indexer.{name}")] = shape
    bias = c.flag("attention_bias")
    return latent_attention(m, x, adjacent=True, bias=bias, q_rank=rank, indexer=indexer if m.context > top else None)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.values.get("num_experts") not in (None, c.get("n_routed_experts")):  # transformers lets it win
        raise c.invalid("n_routed_experts", "what num_experts says")
    sparse = listed_as_sparse(m, m.layer >= c.count("first_k_dense_replace"))
    return deepseek_v3.sparse(m, x) if sparse else gated_ffn(m, x)


FAMILY = Family(
    partial(deepseek_v3.forward, mixer=mixer, ffn=ffn),
    defaults=deepseek_v3.SIZES
    | deepseek_v3.LATENT
    | {"max_position_embeddings": 163840, "head_dim": 64, "index_topk": 2048, "index_head_dim": 128}
    | {"index_n_heads": 64, "first_k_dense_replace": 3, "mlp_layer_types": None, "layer_types": None},
    inert=("qk_head_dim", "mlp_bias"),
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
)
