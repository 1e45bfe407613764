"""Kimi Linear: Kimi Delta Attention, latent attention without rope in some layers, and DeepSeek-V3's experts."""

from enginecheck.families.blocks.experts import experts, listed_as_sparse, routing, stored_as, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.kimi_delta import by_channel, forget_role, kimi_delta, padded
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.stream import embedding, head, head_role, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.config import Config
from enginecheck.families.family import Family
from enginecheck.families.known import deepseek_v3, mixtral
from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE

_OWN = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
_OWN |= {"short_conv_kernel_size": "linear_conv_kernel_dim"}


def published(m: Builder) -> Config:
    """The block in which the publisher has the linear layers' keys. Its sizes win over the config's own."""
    c, key = m.config, "linear_attn_config"
    return Config(c.block(key), {inner: c.get(outer) for inner, outer in _OWN.items()}, f"{c.path(key)}.")


def recurs(m: Builder) -> bool:
    block = published(m)
    if m.config.get("layer_types") is None and block.given("full_attn_layers") and block.given("kda_layers"):
        full, linear = block.items("full_attn_layers"), block.items("kda_layers")
        if not all(type(each) is int and 0 < each <= m.depth for each in (*full, *linear)):
            raise m.config.invalid("linear_attn_config", f"a block whose layers are numbered from 1 to {m.depth}")
        return m.layer + 1 in linear or m.layer + 1 not in full
    return layer_type(m, LINEAR if m.layer % 4 or not m.layer else FULL, (FULL, LINEAR)) == LINEAR


def linear_attention(m: Builder, x: TracedTensor, module: str, heads: int, size: int, length: int) -> TracedTensor:
    down, up = (forget_role(m, module, f"f_{name}_proj.weight").removesuffix(".weight") for name in "ab")
    step = m.linear(m.linear(x, down, size), up, heads * size) + m.weight(
        forget_role(m, module, "dt_bias"), heads * size
    )
    stored = padded(m, forget_role(m, module, "A_log"), 1, 1, heads, 1)
    decay = step.softplus() * by_channel(stored if m.gguf else -stored.exp(), size)
    gate = m.linear(m.linear(x, f"{module}.g_a_proj", size), f"{module}.g_b_proj", heads * size)
    return kimi_delta(m, x, module, decay.split_heads(heads), gate, length)


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if recurs(m):
        return linear_attention(m, x, "self_attn", *map(published(m).size, _OWN))
    rank = c.optional_size("q_lora_rank")
    return latent_attention(m, x, adjacent=False, bias=c.flag("attention_bias"), q_rank=rank, rotates=False)


def module(m: Builder, first: str) -> str:
    return stored_as(m, f"block_sparse_moe.{first}.weight", f"mlp.{first}.weight").partition(".")[0]


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not listed_as_sparse(m, m.layer >= c.count("first_k_dense_replace")):
        return gated_ffn(m, x, module=module(m, "gate_proj"))
    scale, width, name = c.number("routed_scaling_factor"), c.size("moe_intermediate_size"), module(m, "gate")
    how = routing(m, "sigmoid", normalize=c.flag("norm_topk_prob"), eps=1e-20, scale=scale, grouped=True)
    routed = experts(m, x, how, width, choice_bias=True, module=name)
    return with_shared(m, x, routed, c.count("n_shared_experts") * width, f"{name}.shared_experts")


def untied_head(m: Builder, x: TracedTensor) -> TracedTensor:
    return m.linear(x, head_role(m), m.vocabulary) if m.task == GENERATE else head(m, x)


ALIASES = {"model_max_length": "max_position_embeddings", "moe_renormalize": "norm_topk_prob"}
ALIASES |= {"num_expert_group": "n_group", "num_experts": "num_local_experts"}
ALIASES |= {"num_experts_per_token": "num_experts_per_tok", "num_shared_experts": "n_shared_experts"}

FAMILY = Family(
    lambda m: untied_head(m, pre_norm_layers(m, embedding(m), mixer, ffn)),
    defaults={"vocab_size": 163840, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 27}
    | {"num_attention_heads": 32, "num_key_value_heads": 32, "max_position_embeddings": 1048576}
    | {"hidden_act": "silu", "rms_norm_eps": 1e-5, "attention_bias": False, "tie_word_embeddings": False}
    | {**deepseek_v3.LATENT, "q_lora_rank": None, "layer_types": None, "linear_attn_config": None}
    | {"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4}
    | {"num_local_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "moe_intermediate_size": 1024}
    | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.446, "norm_topk_prob": True}
    | {"mlp_layer_types": None, "first_k_dense_replace": 1},
    inert=("head_dim", "qk_head_dim"),
    aliases=ALIASES,
    names=mixtral.NAMES,
)
