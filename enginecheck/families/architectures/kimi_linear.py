"""The GGUF architecture `kimi-linear`, in which both mixers have one number of heads."""

from dataclasses import replace

from enginecheck.families.blocks.experts import experts, routing, stored_scoring, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.latent import latent_attention
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import deepseek_v3, kimi_linear
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    for key in ("key_length_mla", "value_length_mla"):  # without them llama.cpp takes a path that is not this model
        c.size(key)
    if c.count("num_key_value_heads", 1):
        if not m.has("self_attn.k_b_proj.weight") and m.has("self_attn.kv_b_proj.weight"):
            m.refuse("mixer.unknown", "latent attention whose key and value matrices are not split", "key_length_mla")
        return latent_attention(m, x, adjacent=False, bias=False, q_rank=None, rotates=False)
    sizes = map(c.size, ("num_attention_heads", "linear_head_dim", "linear_conv_kernel_dim"))
    return kimi_linear.linear_attention(m, x, "linear_attn", *sizes)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if m.layer < c.count("first_k_dense_replace"):
        return gated_ffn(m, x)
    how = routing(m, stored_scoring(m), eps=1e-20, scale=c.number("routed_scaling_factor") or 1.0)
    width = c.size("moe_intermediate_size")
    return with_shared(m, x, experts(m, x, how, width, choice_bias=True), max(c.count("n_shared_experts"), 1) * width)


NAMES = {f"{name}_proj": f"attn_{name}" for name in "qkv"} | {f"{name}_conv1d": f"ssm_conv1d_{name}" for name in "qkv"}
NAMES |= {f"{name}_proj": f"ssm_{name}" for name in ("f_a", "f_b", "g_a", "g_b")}
NAMES |= {
    "b_proj": "ssm_beta",
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "o_norm": "ssm_norm",
    "o_proj": "attn_output",
}

GGUF = Gguf(
    keys={key: name for key, name in deepseek_v3.GGUF_KEYS.items() if key != "norm_topk_prob"}
    | {key: f"attention.{key}" for key in ("key_length_mla", "value_length_mla")}
    | {"qk_rope_head_dim": "rope.dimension_count"}
    | {"linear_head_dim": "kda.head_dim", "linear_conv_kernel_dim": "ssm.conv_kernel"},
    defaults={"routed_scaling_factor": 0.0, "first_k_dense_replace": 0},
    inert=(*deepseek_v3.GGUF_INERT, "attention.value_length", "attention.q_lora_rank", "rope.freq_base"),
    names={f"{module}.{role}": name for module in ("self_attn", "linear_attn") for role, name in NAMES.items()}
    | {"//output": "output"},
    head="required",
    unscaled=("linear_attn.", "mlp."),
)

ARCHITECTURE = Architecture(
    "kimi-linear",
    "kimi_linear",
    reads=("ssm.conv_kernel", "expert_gating_func"),
    family=replace(kimi_linear.FAMILY, forward=decoder(mixer, ffn), gguf=GGUF),
)
