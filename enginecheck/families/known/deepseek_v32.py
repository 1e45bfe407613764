"""DeepSeek-V3.2: V3 with a sparse-attention indexer. Up to `index_topk` tokens, it is dense attention."""

from functools import partial

from enginecheck.families.blocks.experts import listed_as_sparse
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.layers import layer_type
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor

_INDEXED = "indexed_attention"


def mixer(m: Builder, x: TracedTensor, own_indexer: bool = True) -> TracedTensor:
    c = m.config
    layer_type(m, _INDEXED, (_INDEXED, "deepseek_sparse_attention"))
    most, rank, count, size = map(c.size, ("index_topk", "q_lora_rank", "index_n_heads", "index_head_dim"))
    if m.context > most:
        what = f"an indexer that picks {most} keys; it changes nothing with a --context of at most {most}"
        m.refuse("attention.sparse-indexer", what, "index_topk", N=most)
    if own_indexer:
        shapes = {"wq_b.weight": (count * size, rank), "wk.weight": (size, m.hidden)}
        shapes |= {"weights_proj.weight": (count, m.hidden)}
        for name, shape in {**shapes, "k_norm.weight": (size,), "k_norm.bias": (size,)}.items():
            m.inert[m.name(f"self_attn.indexer.{name}")] = shape
    return latent_attention(m, x, adjacent=True, bias=c.flag("attention_bias"), q_rank=rank)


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
