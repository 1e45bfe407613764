"""MiMo-V2-Flash: scaled values narrower than the keys; layers with a window have sinks and twice the KV heads."""

from enginecheck.families.blocks.attention import heads, mask
from enginecheck.families.blocks.experts import listed_as_sparse, stored_as
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type
from enginecheck.families.blocks.rope import Rotary, block, from_block
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, llama
from enginecheck.program import TracedTensor

_SHARE = {"partial_rotary_factor": 0.334}
_ROPES = {FULL: {"rope_theta": 5e6}, SLIDING: {"rope_theta": 1e4}}


def rope_of(m: Builder, kind: str, size: int) -> Rotary:
    """The config has a block for each kind of layer, and transformers merges nothing into them."""
    if kind not in m.memo:
        c = m.config
        key = "rope_scaling" if c.block("rope_scaling") else "rope_parameters"
        every = Config(c.block(key) or _ROPES, {"truncate": True}, f"{c.path(key)}.")
        p = block(m, every.block(kind), f"{key}.{kind}")
        p.outer = every
        if p.text("rope_type") == "default":
            p.defaults = {**p.defaults, **_SHARE}
        else:
            p.positive("partial_rotary_factor")
        m.memo[kind] = from_block(m, p, size, partial=True)
    found: Rotary = m.memo[kind]
    return found


def window(m: Builder) -> int:
    published = m.config.optional_size("sliding_window_size")  # it does not count the query's own position
    return published + 1 if published else m.config.size("sliding_window")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    kind = layer_type(m, SLIDING if m.layer and (m.layer + 1) % 6 else FULL)
    h, bias, sliding = heads(m), c.flag("attention_bias"), kind == SLIDING
    rotary, shared = rope_of(m, kind, h.size), h.kv * (2 if sliding else 1)
    q = rotary(m.linear(x, "self_attn.q_proj", h.q * h.size, bias).split_heads(h.q))
    k = rotary(m.linear(x, "self_attn.k_proj", shared * h.size, bias).split_heads(shared))
    v = m.linear(x, "self_attn.v_proj", shared * c.size("v_head_dim"), bias) * c.number("attention_value_scale", 1.0)
    sinks = m.weight(stored_as(m, "self_attn.attention_sink_bias", "self_attn.sinks"), h.q) if sliding else None
    y = q.attend(k, v.split_heads(shared), mask=mask(m, window(m) if sliding else None), sinks=sinks)
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return deepseek_v3.routed(m, x) if listed_as_sparse(m, m.layer > 0) else gated_ffn(m, x)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 152576, "intermediate_size": 16384, "num_hidden_layers": 48, "max_position_embeddings": 131072}
    | {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "rms_norm_eps": 1e-5}
    | {"attention_bias": False, "attention_value_scale": 0.707, "sliding_window": 129}
    | dict.fromkeys(("sliding_window_size", "layer_types", "mlp_layer_types", "rope_parameters", "rope_scaling"))
    | {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "norm_topk_prob": True},
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
    left_out={r"model\.mtp\.": "the draft (MTP) head"},
)
