"""Qwen3-Next: Qwen3.5 with experts, whose DeltaNet has its inputs fused by key head."""

from dataclasses import replace

from enginecheck.families.blocks.experts import experts_with_gated_shared, is_sparse
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.recurrent import delta_net
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import qwen3_5_moe_text, qwen3_5_text
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    rotary = rope(m, partial=True)
    return delta_net(m, x, by_head=True) if qwen3_5_text.recurs(m) else qwen3_5_text.gated_attention(m, x, rotary)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return experts_with_gated_shared(m, x, m.config.flag("norm_topk_prob")) if is_sparse(m) else gated_ffn(m, x)


FUSED = {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}

FAMILY = Family(
    decoder(mixer, ffn),
    defaults={**qwen3_5_moe_text.FAMILY.defaults, "vocab_size": 151936, "num_hidden_layers": 48}
    | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True}
    | {"intermediate_size": 5632, "decoder_sparse_step": 1, "mlp_only_layers": None},
    norms=Norms(plus_one=True),
    left_out={r"mtp\.": "the draft (MTP) head"},
    gguf=replace(qwen3_5_moe_text.GGUF, names={**qwen3_5_moe_text.GGUF.names, **FUSED}),
)
