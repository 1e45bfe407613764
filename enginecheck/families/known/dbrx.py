"""DBRX: LayerNorm without a bias, clipped QKV, and experts whose matrices are stored end to end."""

from collections.abc import Mapping
from typing import Any

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.experts import routing
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.program import TracedTensor

_BLOCKS = ("attn_config", "ffn_config", "ffn_config.ffn_act_fn")
_THETA, _CLIP, _POWER = "attn_config.rope_theta", "attn_config.clip_qkv", "ffn_config.moe_normalize_expert_weights"


def flattened(values: Mapping[str, Any]) -> tuple[Mapping[str, Any], str]:
    """The config with the keys of its nested blocks beside them, by their paths."""
    flat = {key: value for key, value in values.items() if "." not in key}
    for name in _BLOCKS:
        if isinstance(block := flat.get(name), Mapping):
            flat |= {f"{name}.{key}": value for key, value in block.items() if "." not in key}
    return flat, ""


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    for name in _BLOCKS:
        c.block(name)
    h = even_heads(m, c.size("num_key_value_heads"))
    rotary = rope(m, h.size)
    if not m.layer and c.get(_THETA) not in (None, rotary.rope.theta):
        why = f"transformers ignores {_THETA} and uses a theta of {rotary.rope.theta:g}; other engines apply it"
        m.findings.warn("config.rope-key", why, _THETA)
    return attention(m, x, rotary, shape=h, fused="stacked", clip=c.optional_positive(_CLIP))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    count, width, power = c.size("num_experts"), c.size("moe_intermediate_size"), c.optional_positive(_POWER)
    if c.values.get("d_model", c.defaults["d_model"]) != m.hidden:
        raise c.invalid("hidden_size", "equal to d_model, by which transformers sizes the experts")
    if power not in (None, 1):
        m.refuse("ffn.unknown", f"experts' weights divided by their {power:g}-norm", _POWER)
    weights = m.linear(x, "mlp.gate", count).route(routing(m, normalize=power is not None))
    gate, up, down = (
        m.weight(f"ffn.experts.mlp.{name}", count * width, m.hidden).reshape(count, width, m.hidden)
        for name in ("w1", "v1", "w2")
    )
    return x.experts(weights, (gate, up, down.t()), activation=activation(m))


FAMILY = Family(
    decoder(mixer, ffn),
    section=flattened,
    defaults={"vocab_size": 32000, "d_model": 2048, "n_heads": 16, "n_layers": 24, "max_seq_len": 2048}
    | {"tie_word_embeddings": False, "attn_config.kv_n_heads": 1, _POWER: 1.0, "ffn_config.ffn_act_fn.name": "silu"}
    | {"ffn_config.ffn_hidden_size": 3584, "ffn_config.moe_num_experts": 4, "ffn_config.moe_top_k": 1}
    | dict.fromkeys((*_BLOCKS, _THETA, _CLIP)),
    inert=(
        *("num_key_value_heads", "attn_config.model_type", "ffn_config.model_type", "ffn_config.hidden_size"),
        *("ffn_config.moe_jitter_eps", "ffn_config.moe_loss_weight"),
    ),
    keys={
        "num_key_value_heads": "attn_config.kv_n_heads",
        "hidden_act": "ffn_config.ffn_act_fn.name",
        "moe_intermediate_size": "ffn_config.ffn_hidden_size",
        "num_experts": "ffn_config.moe_num_experts",
        "num_experts_per_tok": "ffn_config.moe_top_k",
    },
    aliases={
        "num_attention_heads": "n_heads",
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layers",
        "max_position_embeddings": "max_seq_len",
    },
    norms=Norms("layer", 1e-5),
    names={
        **{"embed_tokens": "wte", "layers": "blocks", "norm": "norm_f", "mlp.gate": "ffn.router.layer"},
        **{"input_layernorm": "norm_attn_norm.norm_1", "post_attention_layernorm": "norm_attn_norm.norm_2"},
        **{"self_attn.qkv_proj": "norm_attn_norm.attn.Wqkv", "self_attn.o_proj": "norm_attn_norm.attn.out_proj"},
    },
    bodies=("transformer.", ""),
)
