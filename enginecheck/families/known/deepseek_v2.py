"""DeepSeek-V2: latent attention, and softmax-routed experts whose groups are rated by their best one."""

from enginecheck.families.blocks.experts import experts, routing, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    return latent_attention(m, x, adjacent=True, bias=c.flag("attention_bias"), q_rank=c.optional_size("q_lora_rank"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if m.layer < c.count("first_k_dense_replace"):
        return gated_ffn(m, x, bias=c.flag("mlp_bias"))
    method, width = c.text("topk_method"), c.size("moe_intermediate_size")
    if method not in ("greedy", "group_limited_greedy"):
        raise c.invalid("topk_method", "greedy or group_limited_greedy")
    how = routing(m, normalize=False, scale=c.number("routed_scaling_factor"), grouped=method != "greedy", group_top=1)
    return with_shared(m, x, experts(m, x, how, width), width * c.count("n_shared_experts"), bias=c.flag("mlp_bias"))


FAMILY = Family(
    decoder(mixer, ffn),
    defaults={**llama.FAMILY.defaults, **deepseek_v3.LATENT, "vocab_size": 102400, "first_k_dense_replace": 0}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": None, "moe_intermediate_size": 1407}
    | {"topk_method": "greedy", "n_group": None, "topk_group": None, "routed_scaling_factor": 1.0},
    inert=("qk_head_dim", "norm_topk_prob"),
    aliases={"num_experts": "n_routed_experts"},
)
