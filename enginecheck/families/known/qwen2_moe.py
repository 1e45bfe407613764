"""Qwen2-MoE: Qwen2's attention, and softmax-routed experts beside a shared one that has a gate of its own."""

from enginecheck.families.blocks import experts
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import qwen2
from enginecheck.program import TracedTensor


def window(m: Builder) -> int | None:
    if m.gguf:
        return None
    c = m.config
    enabled = c.flag("use_sliding_window")
    alternate = enabled and m.layer % 2 == 0 and m.layer < c.count("max_window_layers")
    sliding = layer_type(m, SLIDING if alternate else FULL) == SLIDING
    if sliding and not enabled:
        raise c.invalid("use_sliding_window", "true, since layer_types has sliding layers")
    return window_if(m, sliding)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m), bias=m.config.flag("qkv_bias"), out_bias=False, window=window(m))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if experts.is_sparse(m):
        return experts.experts_with_gated_shared(m, x, normalize=m.config.flag("norm_topk_prob"))
    return gated_ffn(m, x)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={**qwen2.FAMILY.defaults, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "qkv_bias": True}
    | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "norm_topk_prob": False}
    | {"shared_expert_intermediate_size": 5632, "decoder_sparse_step": 1, "mlp_only_layers": None},
    gguf=Gguf(
        keys=experts.GATED_SHARED_KEYS,
        defaults=experts.GATED_SHARED_DEFAULTS,
        names=experts.GATED_SHARED_NAMES,
        head="required",
    ),
)
