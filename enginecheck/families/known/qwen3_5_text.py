"""Qwen3.5: three layers of Gated DeltaNet to one of attention with an output gate."""

import math
from dataclasses import replace

from enginecheck.families.blocks.attention import heads, mask, normed_heads, projections
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.recurrent import delta_net
from enginecheck.families.blocks.rope import Rotary, rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf, Norms
from enginecheck.program import TracedTensor
from enginecheck.program.sparse import sparse_attend


def recurs(m: Builder) -> bool:
    c = m.config
    if m.gguf and c.given("recurrent_layers"):
        return bool(c.items("recurrent_layers", c.size("num_hidden_layers"))[m.layer])
    if not m.gguf and c.get("layer_types") is not None:
        return layer_type(m, FULL, (FULL, LINEAR)) == LINEAR
    return bool((m.layer + 1) % c.size("full_attention_interval"))


def gated_attention(m: Builder, x: TracedTensor, rotary: Rotary, picks: TracedTensor | None = None) -> TracedTensor:
    """With `picks`, a query sees only those runs of keys."""
    h, bias = heads(m), m.config.flag("attention_bias")
    both, to_k, to_v = projections(m, h._replace(q=2 * h.q), bias)
    to_q, gate = both.split(h.size, h.size, groups=h.q)
    q = rotary(normed_heads(m, to_q(x), h.q, "self_attn.q_norm", "head"))
    k = rotary(normed_heads(m, to_k(x), h.kv, "self_attn.k_norm", "head"))
    v = to_v(x).split_heads(h.kv)
    y = sparse_attend(q, k, v, picks, h.size**-0.5, picks.attrs["ratio"]) if picks else q.attend(k, v, mask=mask(m))
    return m.linear(y.merge_heads() * gate(x).sigmoid(), "self_attn.o_proj", m.hidden, bias)


def text_rope(m: Builder) -> Rotary:
    """llama.cpp interleaves rope's pairs over three axes. Pairs beyond their sections stay at position 0."""
    rotary = rope(m, partial=True)
    if m.gguf:
        sections = m.config.numbers("mrope_section", 4, least=0)
        if math.inf in sections:
            raise m.config.invalid("mrope_section", "a list of 4 finite numbers")
        places = [pair % (int(sum(sections)) or 1) for pair in range(min(rotary.rope.dims // 2, 1 << 16))]
        if any(place >= 3 * sections[place % 3] for place in places):
            m.refuse("attention.unknown", "rope sections that leave some pairs unrotated", "mrope_section")
    return rotary


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary = text_rope(m)
    return delta_net(m, x) if recurs(m) else gated_attention(m, x, rotary)


GGUF = Gguf(
    keys={
        "full_attention_interval": "full_attention_interval",
        "recurrent_layers": "attention.recurrent_layers",
        "mrope_section": "rope.dimension_sections",
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "linear_inner_size": "ssm.inner_size",
    },
    defaults={"full_attention_interval": 4},
    inert=("full_attention_interval",),  # beside recurrent_layers
    names={
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    },
    partial_rope=True,
    draft_blocks=True,
)
FUSED = {"linear_attn.in_proj_qkvz": "attn_qkv_gate", "linear_attn.in_proj_ba": "ssm_beta_alpha"}

BASE = (
    {"vocab_size": 248320, "hidden_size": 4096, "num_hidden_layers": 32, "max_position_embeddings": 32768}
    | {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
    | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "layer_types": None, "full_attention_interval": 4}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "attention_bias": False, "tie_word_embeddings": False}
)

FAMILY = Family(
    decoder(mixer, gated_ffn),
    defaults=BASE | {"intermediate_size": 12288},
    norms=Norms(plus_one=True),
    bodies=("model.", "model.language_model.", ""),
    more_bodies=("model.model.", "model.language_model.model."),
    more_heads=("model.lm_head", "model.language_model.lm_head"),
    left_out={r"mtp\.": "the draft (MTP) head", r"model\.(language_model\.)?visual\.": "the vision tower"},
    gguf=replace(GGUF, names={**GGUF.names, **FUSED}),
)
