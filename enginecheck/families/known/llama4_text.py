"""Llama 4: chunked attention with rope, full attention with a temperature, and experts that weigh their input."""

from dataclasses import replace

from enginecheck.families.blocks.attention import heads, mask, projections
from enginecheck.families.blocks.experts import Banks, bank_factors, banks, halves, routing_by_logits, with_shared
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.layers import CHUNKED, FULL, layer_type, slides
from enginecheck.families.blocks.rope import from_gguf, rope, stored_factor
from enginecheck.families.blocks.stream import decoder, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf
from enginecheck.families.known import llama
from enginecheck.program import Temperature, TracedTensor


def kind(m: Builder) -> tuple[bool, bool]:
    """Whether the current layer has rope, and whether it is chunked."""
    c = m.config
    if m.gguf:
        c.size("sliding_window")  # llama.cpp asks only that it is not 0
        return (m.layer + 1) % 4 != 0, slides(m, period=4)
    listed = c.items("no_rope_layers") if c.get("no_rope_layers") else ()
    if 0 < len(listed) < m.depth:
        raise c.invalid("no_rope_layers", f"a list of {m.depth}")
    has_rope = bool(listed[m.layer] if listed else (m.layer + 1) % c.size("no_rope_layer_interval"))
    usual = CHUNKED if has_rope and c.get("attention_chunk_size") is not None else FULL
    return has_rope, layer_type(m, usual, (FULL, CHUNKED)) == CHUNKED


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    h, bias, (has_rope, chunked), rotary = heads(m), c.flag("attention_bias"), kind(m), rope(m, adjacent=True)
    q, k, v = (each(x).split_heads(n) for each, n in zip(projections(m, h, bias), (h.q, h.kv, h.kv), strict=True))
    if m.gguf and chunked:
        local = from_gguf(m, h.size, c.optional_positive("rope_local_base_freq"), stored_factor(m))
        rotary = local._replace(rope=replace(local.rope, adjacent=True))
    if has_rope:
        q, k = rotary(q), rotary(k)
        if c.size("num_experts") != 128 if m.gguf else c.flag("use_qk_norm"):
            q, k = norm(m, q, None), norm(m, k, None)
    elif c.get("attn_temperature_tuning"):  # early releases wrote 4 for true
        q = q.temperature(Temperature(c.number("attn_scale"), c.size("floor_scale"), offset=1))
    y = q.attend(k, v, mask=mask(m, chunk=c.size("attention_chunk_size") if chunked else None))
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden, bias)


def stored_banks(m: Builder, count: int, width: int) -> Banks:
    # Under compressed-tensors, transformers builds one module for each expert.
    if m.gguf or m.config.block("quantization_config").get("quant_method") == "compressed-tensors":
        return banks(m, width)
    both = m.weight("mlp.experts.gate_up_proj", count, m.hidden, 2 * width)
    return *halves(both.t()), m.weight("mlp.experts.down_proj", count, width, m.hidden).t()


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    listed = not m.gguf and c.get("moe_layers") is not None
    if m.layer not in c.items("moe_layers") if listed else (m.layer + 1) % c.size("interleave_moe_layer_step"):
        return gated_ffn(m, x, width=c.size("intermediate_size_mlp"))
    count, width = c.size("num_experts"), c.size("intermediate_size")
    weights = m.linear(x, "mlp.gate", count).route(routing_by_logits(m, "sigmoid", normalize=False))
    stored = stored_banks(m, count, width)
    routed = x.experts(weights, stored, activation=activation(m), weigh_input=True, factors=bank_factors(m, stored))
    return with_shared(m, x, routed, width)


FAMILY = Family(
    decoder(mixer, ffn),
    defaults=llama.BASE
    | {"vocab_size": 202048, "hidden_size": 5120, "intermediate_size": 8192, "intermediate_size_mlp": 16384}
    | {"num_hidden_layers": 48, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128}
    | {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "attention_bias": False}
    | {"use_qk_norm": True, "no_rope_layers": None, "no_rope_layer_interval": 4, "layer_types": None}
    | {"attention_chunk_size": 8192, "attn_temperature_tuning": True, "floor_scale": 8192, "attn_scale": 0.1}
    | {"num_local_experts": 16, "num_experts_per_tok": 1, "moe_layers": None, "interleave_moe_layer_step": 1}
    | {"quantization_config": None},
    inert=("router_jitter_noise",),
    keys={"num_experts": "num_local_experts"},
    names={
        "mlp": "feed_forward",
        "mlp.gate": "feed_forward.router",
        "mlp.shared_experts": "feed_forward.shared_expert",
    },
    bodies=("model.", "language_model.model."),
    heads=("lm_head", "language_model.lm_head"),
    more_bodies=(),
    more_heads=(),
    gguf=Gguf(
        keys={"intermediate_size": "expert_feed_forward_length", "intermediate_size_mlp": "feed_forward_length"}
        | {"interleave_moe_layer_step": "interleave_moe_layer_step"},
        defaults={"sliding_window": 8192},
        inert=("feed_forward_length", "attention.rope_pattern", "expert_feed_forward_length", "expert_used_count"),
        rope_factors="either",
    ),
)
