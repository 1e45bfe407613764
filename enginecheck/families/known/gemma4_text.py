"""Gemma 4: Gemma 3's layers with shared keys and values, experts beside the FFN, and an input for each layer."""

from enginecheck.families.blocks.experts import Banks, bank_factors, banks, halves, routing
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.layers import FULL, SLIDING, slides
from enginecheck.families.blocks.shared_kv import first_borrower, sharing_attention
from enginecheck.families.blocks.stream import Sublayer, embedding, epsilon, head, norm, sandwich
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import gemma2, gemma3_text
from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if c.get("use_bidirectional_attention") == "all" and m.task != GENERATE:
        m.causal = False
    elif c.get("use_bidirectional_attention") not in (None, "vision"):
        m.refuse("attention.bidirectional", "attention that is not causal", "use_bidirectional_attention")
    if m.gguf:
        c.items("sliding_window_pattern", m.depth)  # required, and as a list
    # transformers takes the window off the last layer, whatever the config says.
    return sharing_attention(m, x, slides(m, period=6) and (bool(m.gguf) or m.layer < m.depth - 1))


def dense(m: Builder, x: TracedTensor) -> TracedTensor:
    doubled = m.config.flag("use_double_wide_mlp") and m.layer >= first_borrower(m)
    width = m.config.size("intermediate_size") * (2 if doubled else 1)
    return gated_ffn(m, norm(m, x, "pre_feedforward_layernorm"), width=width)


def routed(m: Builder, x: TracedTensor) -> TracedTensor:
    count, width = m.config.size("num_experts"), m.config.size("moe_intermediate_size")
    scales = (m.optional if m.gguf else m.weight)("router.per_expert_scale", count)
    source = x.rms_norm(m.weight("router.scale", m.hidden) * m.hidden**-0.5, epsilon(m))
    weights = m.linear(source, "router.proj", count).route(routing(m), scales=scales)
    stored = _banks(m, count, width)
    factors = (*bank_factors(m, stored)[:2], None)  # the last bank's is the router's `scales`
    return norm(m, x, "pre_feedforward_layernorm_2").experts(weights, stored, activation=activation(m), factors=factors)


def _banks(m: Builder, count: int, width: int) -> Banks:
    first = "experts.0.down_proj.weight"
    # ModelOpt and MLX give them one by one, which transformers does not load.
    if not m.gguf and m.has(first) and m.tensors[m.name(first)].format in ("PACKED_NVFP4", "MLX"):
        return banks(m, width, "experts")
    if m.gguf and not m.has("experts.gate_up_proj"):
        gate, up = (m.weight(f"experts.{name}_proj", count, width, m.hidden) for name in ("gate", "up"))
    else:
        gate, up = halves(m.weight("experts.gate_up_proj", count, 2 * width, m.hidden))
    return gate, up, m.weight("experts.down_proj", count, m.hidden, width)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    y = dense(m, x)
    stored = m.has("router.proj.weight") or m.has("experts.down_proj")
    if stored if m.gguf else m.config.flag("enable_moe_block"):
        y = norm(m, y, "post_feedforward_layernorm_1") + norm(m, routed(m, x), "post_feedforward_layernorm_2")
    return y


def layer_input(m: Builder, x: TracedTensor, embedded: TracedTensor, width: int) -> TracedTensor:
    rows = m.vocabulary if m.gguf else m.config.count("vocab_size_per_layer_input", least=m.vocabulary)
    table = m.weight("/embed_tokens_per_layer.weight", rows, m.depth * width).narrow(1, m.layer * width, width)
    project = m.projection("/per_layer_model_projection", m.depth * width).rows(m.layer * width, width)
    projected = norm(m, project(embedded) * m.hidden**-0.5, "/per_layer_projection_norm")
    own = (projected + m.ids.embed(table) * width**0.5) * 0.5**0.5
    gate = m.linear(x, "per_layer_input_gate", width).activate(activation(m))
    return m.linear(gate * own, "per_layer_projection", m.hidden)


def forward(m: Builder, ffn: Sublayer = ffn) -> TracedTensor:
    c = m.config
    width = c.count("hidden_size_per_layer_input", 0) if c.knows("hidden_size_per_layer_input") else 0
    x = embedded = embedding(m, scale=m.hidden**0.5)
    for _ in m.layers():
        x = x + sandwich(m, x, mixer, "input_layernorm", "post_attention_layernorm")
        x = x + norm(m, ffn(m, x), "post_feedforward_layernorm")
        if width:
            x = x + norm(m, layer_input(m, x, embedded, width), "post_per_layer_input_norm")
        if scalar := (m.optional if m.gguf else m.weight)("layer_scalar", 1):
            x = x * scalar
    return head(m, norm(m, x, "norm"), softcap=gemma3_text.logit_cap(m))


DENSE_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
    **dict.fromkeys(("attention_bias", "attention_k_eq_v", "use_double_wide_mlp"), False),
    **dict.fromkeys(("layer_types", "per_layer_config", "num_global_key_value_heads")),
    **dict.fromkeys(("final_logit_softcapping", "use_bidirectional_attention")),
}

FAMILY = Family(
    forward,
    defaults={
        **DENSE_DEFAULTS,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
    },
    keys={"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"},
    gguf=Gguf(
        keys={
            "local_head_dim": "attention.key_length_swa",
            "v_local_head_dim": "attention.value_length_swa",
            "local_rotary_dim": "rope.dimension_count_swa",
            "num_kv_shared_layers": "attention.shared_kv_layers",
            "hidden_size_per_layer_input": "embedding_length_per_layer_input",
        },
        defaults={"num_kv_shared_layers": 0, "final_logit_softcapping": 30.0},
        inert=("expert_feed_forward_length",),
        names={
            **gemma2.SANDWICH_NAMES,
            "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
            "post_feedforward_layernorm_1": "post_ffw_norm_1",
            "post_feedforward_layernorm_2": "post_ffw_norm_2",
            "router.proj": "ffn_gate_inp",
            "router.scale": "ffn_gate_inp.scale",
            "router.per_expert_scale": "ffn_down_exps.scale",
            **{f"experts.{name}_proj": f"ffn_{name}_exps.weight" for name in ("gate", "up", "gate_up", "down")},
            "embed_tokens_per_layer": "per_layer_token_embd",
            "per_layer_model_projection": "per_layer_model_proj",
            "per_layer_projection_norm": "per_layer_proj_norm",
            "per_layer_input_gate": "inp_gate",
            "per_layer_projection": "proj",
            "post_per_layer_input_norm": "post_norm",
            "layer_scalar": "layer_output_scale.weight",
        },
    ),
)
