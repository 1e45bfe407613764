"""LFM2 with sigmoid-routed experts after the first few layers."""

from enginecheck.families.blocks.experts import experts, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import lfm2
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    m.config.items("layer_types", m.depth)  # here they have no default
    return lfm2.mixer(m, x)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if m.layer < c.count("num_dense_layers"):
        return gated_ffn(m, x, function="silu")
    how = routing(m, "sigmoid", normalize=c.flag("norm_topk_prob"), eps=1e-6, scale=c.number("routed_scaling_factor"))
    bias = c.flag("use_expert_bias") and m.weight("mlp.expert_bias", c.size("num_experts"))
    return experts(m, x, how, c.size("moe_intermediate_size"), choice_bias=bias, function="silu")


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=lfm2.BASE
    | {"hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2}
    | {"num_experts": 32, "num_experts_per_tok": 4, "norm_topk_prob": True}
    | {"use_expert_bias": True, "routed_scaling_factor": 1.0},
    keys=lfm2.FAMILY.keys,
    aliases={"tie_embedding": "tie_word_embeddings"},
    names={**lfm2.FAMILY.names, "mlp": "feed_forward"}
    | {"mlp.experts.gate_proj.weight": "feed_forward.experts.w1.weight"}
    | {"mlp.experts.up_proj.weight": "feed_forward.experts.w3.weight"}
    | {"mlp.experts.down_proj.weight": "feed_forward.experts.w2.weight"},
)
