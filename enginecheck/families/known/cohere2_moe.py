"""Command A+: Command A with experts, after a few dense layers that have a pattern of windows of their own."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, listed_as_sparse, routing
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type, window_if
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import cohere, cohere2
from enginecheck.program import TracedTensor


def slides(m: Builder) -> bool:
    c, dense = m.config, m.config.count("first_k_dense_replace")
    if c.get("layer_types") is not None:
        return layer_type(m, FULL) == SLIDING
    if m.layer < dense:
        return bool((m.layer + 1) % c.size("prefix_dense_sliding_window_pattern"))
    return bool((m.layer - dense + 1) % c.size("sliding_window_pattern"))


def mixer(m: Builder, x: TracedTensor, sparse: bool) -> TracedTensor:
    c, rotary, sliding = m.config, rope(m, adjacent=True), slides(m)
    rotates = sliding or (not sparse and c.count("prefix_dense_sliding_window_pattern") == 1)
    return attention(m, x, rotary if rotates else None, bias=c.flag("attention_bias"), window=window_if(m, sliding))


def routed_and_shared(m: Builder, x: TracedTensor) -> list[TracedTensor]:
    c = m.config
    width, shared = c.size("intermediate_size"), c.count("num_shared_experts")
    if (scoring := c.text("expert_selection_fn")) not in ("softmax", "sigmoid"):
        raise c.invalid("expert_selection_fn", "softmax or sigmoid")
    how = routing(m) if scoring == "softmax" else routing(m, "sigmoid", normalize=c.flag("norm_topk_prob"))
    routed = experts(m, x, how, width)
    if not shared:
        return [routed]
    if (strategy := c.text("shared_expert_combination_strategy")) not in ("sum", "average"):
        raise c.invalid("shared_expert_combination_strategy", "sum or average")
    both = [routed, gated_ffn(m, x, module="mlp.shared_experts", width=shared * width)]
    return both if strategy == "sum" else [each * 0.5 for each in both]


def forward(m: Builder) -> TracedTensor:
    c, x = m.config, embedding(m)
    if c.block("rope_scaling") and c.block("rope_scaling") != c.values.get("rope_parameters"):
        raise c.invalid("rope_scaling", "moved to rope_parameters: transformers ignores it in this family")
    style = Norms() if c.get("rms_norm_eps") is not None else cohere.FAMILY.norms
    dense_width = c.size("prefix_dense_intermediate_size", c.size("intermediate_size"))
    for layer in m.layers():
        y, sparse = norm(m, x, "input_layernorm", style), listed_as_sparse(m, layer >= c.count("first_k_dense_replace"))
        branches = routed_and_shared(m, y) if sparse else [gated_ffn(m, y, width=dense_width)]
        x = x + sum(branches, mixer(m, y, sparse))
    return head(m, norm(m, x, "norm", style), scale=c.number("logit_scale"))


FAMILY = Family(
    forward,
    defaults={**cohere2.FAMILY.defaults, "head_dim": 128, "rope_theta": 10000.0, "rope_scaling": None}
    | {"num_experts": 8, "num_experts_per_tok": 2, "expert_selection_fn": "softmax", "norm_topk_prob": True}
    | {"num_shared_experts": 0, "shared_expert_combination_strategy": "average"}
    | {"first_k_dense_replace": 0, "prefix_dense_sliding_window_pattern": 1}
    | dict.fromkeys(("rms_norm_eps", "mlp_layer_types", "prefix_dense_intermediate_size")),
)
