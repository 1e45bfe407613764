"""MiniMax-M3: Gemma's norms, gpt-oss's clamped SwiGLU, and an indexer that picks blocks of keys.

Up to as many tokens as those blocks hold, it is dense attention. Only the multimodal class loads the published names.
"""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import banks, halves, listed_as_sparse, routing, stored_as
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, layer_type
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import llama, mixtral
from enginecheck.program import TracedTensor

_INDEXED = "indexed_attention"
_SPARSE_KEYS = {"index_n_heads": "sparse_num_index_heads", "index_head_dim": "sparse_index_dim"}
_SPARSE_KEYS |= {"index_block_size": "sparse_block_size", "index_topk_blocks": "sparse_topk_blocks"}
_FUNCTIONS = {1.702: "quick_gelu", 1.0: "silu"}


def pass_over_indexer(m: Builder, count: int, size: int, block: int, blocks: int) -> None:
    m.indexers.append(size)
    if m.config.given("is_causal") and not m.config.flag("is_causal"):
        m.refuse("attention.unknown", "an indexer without a causal mask", "is_causal")
    if count != m.config.size("num_key_value_heads"):
        raise m.config.invalid("index_n_heads", "the number of KV heads")
    if m.context > (most := block * blocks):
        what = f"an indexer that picks {blocks} blocks of keys; it changes nothing with a --context of at most {most}"
        m.refuse("attention.sparse-indexer", what, "index_topk_blocks", N=most)
    shapes = {"q_proj": (count * size, m.hidden), "k_proj": (size, m.hidden), "q_norm": (size,), "k_norm": (size,)}
    for name, shape in shapes.items():
        m.inert[m.name(published(m, f"self_attn.index_{name}.weight", f"self_attn.indexer.{name}.weight"))] = shape


def published(m: Builder, name: str, in_memory: str) -> str:
    return stored_as(m, name, in_memory) if m.family.multimodal else in_memory


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, key = m.config, "sparse_attention_freq"
    old = Config(c.block("sparse_attention_config"), {}, c.path("sparse_attention_config") + ".")
    indexed = c.get("layer_types") is None and old.given(key) and old.items(key, m.depth)[m.layer]
    if layer_type(m, _INDEXED if indexed else FULL, (FULL, _INDEXED, "minimax_m3_sparse")) != FULL:
        pass_over_indexer(
            m, *(old.size(name) if old.given(name) else c.size(key) for key, name in _SPARSE_KEYS.items())
        )
    return attention(m, x, rope(m, partial=True), qk_norm="head")


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    function, limit = _FUNCTIONS.get(alpha := c.number("swiglu_alpha"), "silu"), c.number("swiglu_limit", least=0)
    if alpha not in _FUNCTIONS:
        m.refuse("ffn.unknown", f"SwiGLU with an alpha of {alpha:g}", "swiglu_alpha")

    def dense(module: str, key: str) -> TracedTensor:
        fused = not m.family.multimodal or m.has(f"{module}.gate_up_proj.weight")
        return gated_ffn(
            m, x, module=module, width=c.size(key), function=function, fused=fused, limit=limit, up_shift=1.0
        )

    listed = c.get("mlp_layer_types") is None and c.get("moe_layer_freq") is not None
    if not listed_as_sparse(m, not listed or bool(c.items("moe_layer_freq", m.depth)[m.layer])):
        return dense("mlp", "dense_intermediate_size")
    count, width = c.size("num_experts"), c.size("intermediate_size")
    module = published(m, "block_sparse_moe.gate.weight", "mlp.gate.weight").partition(".")[0]
    bias = m.weight(published(m, "block_sparse_moe.e_score_correction_bias", "mlp.gate.e_score_correction_bias"), count)
    how = routing(m, "sigmoid", scale=c.number("routed_scaling_factor"))
    if m.family.multimodal:
        stored = banks(m, width, f"{module}.experts")
    else:
        both = m.weight("mlp.experts.gate_up_proj", count, 2 * width, m.hidden)
        stored = *halves(both), m.weight("mlp.experts.down_proj", count, m.hidden, width)
    weights = m.linear(x, f"{module}.gate", count).route(how, bias)
    routed = x.experts(weights, stored, activation=function, limit=limit, up_shift=1.0)
    return routed + dense(f"{module}.shared_experts", "shared_intermediate_size")


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 200064, "hidden_size": 6144, "num_hidden_layers": 60, "max_position_embeddings": 524288}
    | {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128, "rope_theta": 5e6}
    | {"intermediate_size": 3072, "dense_intermediate_size": 12288, "shared_intermediate_size": 3072}
    | {"num_local_experts": 128, "num_experts_per_tok": 4, "routed_scaling_factor": 2.0}
    | {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}
    | {"index_n_heads": 4, "index_head_dim": 128, "index_block_size": 128, "index_topk_blocks": 16}
    | dict.fromkeys(("layer_types", "mlp_layer_types", "moe_layer_freq", "sparse_attention_config")),
    inert=("rotary_dim", "router_jitter_noise", "index_local_blocks"),
    aliases=mixtral.FAMILY.aliases,
    norms=Norms(plus_one=True),
    names=mixtral.NAMES,
    left_out={r"(.*\.)?mtp\.": "the draft (MTP) head"},
)
