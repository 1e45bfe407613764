"""Qwen3-VL with experts."""

from dataclasses import replace

from enginecheck.families.blocks.experts import banks, expert_width, halves, is_sparse, routing
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama, qwen3_vl
from enginecheck.program import TracedTensor


def bank(m: Builder, role: str, outputs: int, inputs: int) -> TracedTensor:
    """The published checkpoints store [experts, in, out]. transformers transposes a bank that does not fit as it is."""
    count, stored = m.config.size("num_experts"), m.tensors.get(m.name(role))
    if stored and stored.shape == (count, inputs, outputs) and inputs != outputs:
        return m.weight(role, count, inputs, outputs).t()
    return m.weight(role, count, outputs, inputs)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if not is_sparse(m):
        return gated_ffn(m, x)
    width, weights = expert_width(m), m.linear(x, "mlp.gate", m.config.size("num_experts")).route(routing(m))
    if m.mlx:
        return x.experts(weights, banks(m, width), activation=activation(m))
    gate, up = halves(bank(m, "mlp.experts.gate_up_proj", 2 * width, m.hidden))
    return x.experts(weights, (gate, up, bank(m, "mlp.experts.down_proj", m.hidden, width)), activation=activation(m))


_TEXT = Family(
    decoder(qwen3_vl.mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": None, "max_position_embeddings": 128000}
    | {"attention_bias": False, "rope_theta": 5e5, "decoder_sparse_step": 1, "mlp_only_layers": None}
    | {"num_local_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
    inert=("norm_topk_prob",),
    aliases={"num_experts": "num_local_experts"},
)

FAMILY = replace(qwen3_vl.FAMILY, text="qwen3_vl_moe_text", own=_TEXT)
