"""DeepSeek-V3.2: V3 with a sparse-attention indexer. Up to `index_topk` tokens, it is dense attention."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.experts import Scoring, listed_as_sparse, stored_scoring
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.indexer import GGUF_KEYS, picks, sizes
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.layers import layer_type
from enginecheck.families.blocks.rope import Rotary
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf, Norms
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor

_INDEXED = "indexed_attention"
KEY_NORM = Norms("layer", 1e-6, bias=True)


def _require_loadable(m: Builder, size: int) -> None:
    c = m.config
    for key in ("key_length_mla", "value_length_mla"):
        c.size(key)
    if size < c.size("qk_rope_head_dim"):
        raise c.invalid("qk_rope_head_dim", f"at most the {size} values of the indexer's heads")
    if size == c.size("head_dim"):
        m.refuse("attention.unknown", "a cache as wide as the indexer's, which llama.cpp rotates too", "head_dim")


def mixer(
    m: Builder, x: TracedTensor, own_indexer: bool = True, adjacent: bool = False, key_norm: Norms = KEY_NORM
) -> TracedTensor:
    """`adjacent` is how the indexer pairs its rope. The attention's own pairs always are."""
    c = m.config
    layer_type(m, _INDEXED, (_INDEXED, "deepseek_sparse_attention"))
    (top, count, size), rank = sizes(m), c.size("q_lora_rank")
    if m.gguf:
        _require_loadable(m, size)
    if not own_indexer and not m.layer:
        raise c.invalid("indexer_types", "a list that gives the first layer an indexer")
    m.indexers += [size] if own_indexer else []

    def indexer(source: TracedTensor, rotary: Rotary) -> TracedTensor:
        if own_indexer:
            rotary = rotary._replace(rope=replace(rotary.rope, adjacent=adjacent))
            q = m.linear(source, "self_attn.indexer.wq_b", count * size).split_heads(count)
            k = norm(m, m.linear(x, "self_attn.indexer.wk", size), "self_attn.indexer.k_norm", key_norm)
            weights = m.linear(x, "self_attn.indexer.weights_proj", count)
            m.memo["picks"] = picks(m, rotary(q), rotary(k.split_heads(1)), weights, top)
        latest: TracedTensor = m.memo["picks"]
        return latest

    shapes: dict[str, tuple[int, ...]] = {"wq_b.weight": (count * size, rank), "wk.weight": (size, m.hidden)}
    shapes |= {"weights_proj.weight": (count, m.hidden), "k_norm.weight": (size,), "k_norm.bias": (size,)}
    shapes = {m.name(f"self_attn.indexer.{name}"): shape for name, shape in shapes.items()}
    if own_indexer and m.context <= top:
        m.inert |= shapes
    elif m.gguf and not own_indexer:  # llama.cpp loads them if they are there
        m.inert |= {name: shape for name, shape in shapes.items() if name in m.tensors}
    bias = c.flag("attention_bias")
    return latent_attention(m, x, adjacent=True, bias=bias, q_rank=rank, indexer=indexer if m.context > top else None)


def ffn(m: Builder, x: TracedTensor, usual: Scoring | None = None) -> TracedTensor:
    """`usual` is the scoring of a GGUF that names none."""
    c = m.config
    if m.gguf and m.layer >= c.count("first_k_dense_replace"):
        return deepseek_v3.sparse(m, x, m.has("mlp.gate.e_score_correction_bias"), stored_scoring(m, usual))
    if c.values.get("num_experts") not in (None, c.get("n_routed_experts")):  # transformers lets it win
        raise c.invalid("n_routed_experts", "what num_experts says")
    sparse = listed_as_sparse(m, m.layer >= c.count("first_k_dense_replace"))
    return deepseek_v3.sparse(m, x) if sparse else gated_ffn(m, x)


_INDEXER_NAMES = {"wq_b": "attn_q_b", "wk": "attn_k", "k_norm": "k_norm", "weights_proj": "proj"}
GGUF = Gguf(
    draft_blocks=True,
    keys=deepseek_v3.GGUF_KEYS | deepseek_v3.GGUF_LATENT_KEYS | GGUF_KEYS,
    defaults=deepseek_v3.GGUF_DEFAULTS | {"mscale": 1.0},
    inert=deepseek_v3.GGUF_INERT,
    counts=("n_shared_experts", "moe_intermediate_size"),
    names={"//output": "output"} | {f"self_attn.indexer.{a}": f"indexer.{b}" for a, b in _INDEXER_NAMES.items()},
)

FAMILY = Family(
    partial(deepseek_v3.forward, mixer=mixer, ffn=ffn),
    defaults=deepseek_v3.SIZES
    | deepseek_v3.LATENT
    | {"max_position_embeddings": 163840, "head_dim": 64, "index_topk": 2048, "index_head_dim": 128}
    | {"index_n_heads": 64, "first_k_dense_replace": 3, "mlp_layer_types": None, "layer_types": None},
    inert=("qk_head_dim", "mlp_bias"),
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
    gguf=GGUF,
)
