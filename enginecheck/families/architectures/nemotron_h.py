"""The GGUF architecture `nemotron_h`. A layer's KV heads and FFN width say which block it is."""

from dataclasses import replace

from enginecheck.families.architectures.granitehybrid import ROPE_KEYS
from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import expert_width, experts, routing
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.recurrent import mamba2, mamba_head_size
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import deepseek_v3, nemotron_h
from enginecheck.families.known.mamba2 import GGUF as MAMBA2
from enginecheck.families.spelling import EPSILON_KEYS, SSM_KEYS
from enginecheck.program import TracedTensor


def chosen(m: Builder) -> int | None:
    """The layer's number of experts for a token, where a list has one. Only this architecture routes by such a list."""
    c, key = m.config, "num_experts_per_tok"
    if isinstance(c.get(key), int):
        return None
    top = c.items(key, c.size("num_hidden_layers"))[m.layer]
    if type(top) is not int or top < 1:
        raise c.invalid(key, "a whole number from 1 in each layer with experts")
    return top


def sparse(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    scale, narrow = c.number("routed_scaling_factor") or 1.0, c.count("moe_latent_size")
    how = routing(m, "sigmoid", normalize=c.flag("norm_topk_prob"), scale=scale, top=chosen(m))
    latent = m.linear(x, "mlp.fc1_latent_proj", narrow) if narrow else None
    y = experts(m, x, how, expert_width(m), choice_bias=True, gated=False, latent=latent)
    y = m.linear(y, "mlp.fc2_latent_proj", m.hidden) if narrow else y
    return y + plain_ffn(m, x, module="mlp.shared_experts", width=c.size("moe_shared_expert_intermediate_size"))


def block(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.count("intermediate_size"):
        return sparse(m, x) if c.count("num_experts") else plain_ffn(m, x)
    if c.count("num_key_value_heads", 1):
        return attention(m, x, None)
    return mamba2(m, x, mamba_head_size(m, c.size("inner_size")))


def forward(m: Builder) -> TracedTensor:
    c = m.config
    c.defaults = {**c.defaults, "attention.layer_norm_rms_epsilon": c.number("layer_norm_eps", least=0)}
    x = embedding(m)
    for _ in m.layers():
        x = x + block(m, norm(m, x, "input_layernorm"))
    return head(m, norm(m, x, "norm"))


GGUF = Gguf(
    keys={**MAMBA2.keys, "moe_latent_size": "moe_latent_size"}
    | {key: deepseek_v3.GGUF_KEYS[key] for key in ("n_shared_experts", "routed_scaling_factor", "norm_topk_prob")}
    | {"moe_shared_expert_intermediate_size": "expert_shared_feed_forward_length"},
    defaults={"routed_scaling_factor": 0.0, "norm_topk_prob": False, "intermediate_size": 0}
    | dict.fromkeys(("moe_intermediate_size", "moe_shared_expert_intermediate_size"), 0)
    | dict.fromkeys(("moe_latent_size", "n_shared_experts"), 0),
    inert=ROPE_KEYS,
    counts=(*MAMBA2.keys, "rotary_dim", "n_shared_experts", "num_attention_heads", "head_dim", "v_head_dim"),
    names={**MAMBA2.names, "mlp.fc1_latent_proj": "ffn_latent_down", "mlp.fc2_latent_proj": "ffn_latent_up"},
    optional_biases=("self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"),
    permuted=True,
    draft_blocks=True,
)
FAMILY = replace(nemotron_h.FAMILY, forward=forward, gguf=GGUF)
ARCHITECTURE = Architecture("nemotron_h", "nemotron_h", (*SSM_KEYS, *EPSILON_KEYS), FAMILY)
