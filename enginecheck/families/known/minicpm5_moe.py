"""MiniCPM5: attention whose queries' matrix also holds an output gate, and DeepSeek-V3's experts."""

from enginecheck.families.blocks.attention import heads, mask
from enginecheck.families.blocks.experts import listed_as_sparse
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.get("use_gated_attention") is False:
        raise c.invalid("use_gated_attention", "true")
    h, bias, rotary = heads(m), c.flag("attention_bias"), rope(m)
    to_q, gate = m.projection("self_attn.q_gate_proj", 2 * h.q * h.size, bias=bias).split(h.size, h.size, groups=h.q)
    k, v = (m.linear(x, f"self_attn.{n}_proj", h.kv * h.size, bias).split_heads(h.kv) for n in "kv")
    y = rotary(to_q(x).split_heads(h.q)).attend(rotary(k), v, mask=mask(m)).merge_heads()
    return m.linear(y * gate(x).sigmoid(), "self_attn.o_proj", m.hidden, bias)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    sparse = listed_as_sparse(m, m.layer >= m.config.count("first_k_dense_replace"))
    return deepseek_v3.sparse(m, x) if sparse else gated_ffn(m, x)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=deepseek_v3.SIZES
    | {"vocab_size": 130560, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 28}
    | {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 524288}
    | {"rope_theta": 5e6, "use_gated_attention": True, "mlp_layer_types": None, "first_k_dense_replace": 1}
    | {"n_routed_experts": 160, "num_experts_per_tok": 16, "moe_intermediate_size": 512}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 3.66},
    keys=deepseek_v3.FAMILY.keys,
    aliases={"num_local_experts": "n_routed_experts"},
    renamed={"self_attn.q_gate_proj": "self_attn.q_proj"},
)
