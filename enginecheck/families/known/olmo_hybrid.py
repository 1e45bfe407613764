"""OLMo Hybrid: layers of Gated DeltaNet with norms before the blocks, and layers of OLMo 2 with norms after them."""

from functools import partial, reduce

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import stored_as
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.layers import FULL, LINEAR, layer_type
from enginecheck.families.blocks.recurrent import Channels, DeltaHeads, conv_taps, log_decay, runs
from enginecheck.families.blocks.rope import parameters, rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def delta_heads(m: Builder) -> DeltaHeads:
    c = m.config
    keys, values = (c.size(f"linear_num_{kind}_heads", c.size("num_attention_heads")) for kind in ("key", "value"))
    size = c.size("linear_key_head_dim", int(0.75 * m.hidden / keys))
    return DeltaHeads(keys, values, size, c.size("linear_value_head_dim", 2 * size))


def taps(m: Builder, widths: list[int]) -> list[TracedTensor]:
    """The convolution is stored whole, or part by part, or in the thirds that `save_pretrained` cuts."""
    length, roles = m.config.size("linear_conv_kernel_dim"), [f"linear_attn.{name}_conv1d" for name in "qkv"]
    names, total = [m.name(f"{role}.weight") for role in roles], sum(widths)
    if m.has("linear_attn.conv1d.weight"):
        return runs(conv_taps(m, "linear_attn.conv1d", total, length), widths)
    third = -(-total // 3)
    if third != widths[0] and 2 * third < total and names[0] in m.tensors and m.tensors[names[0]].shape[:1] == (third,):
        thirds = zip(roles, (third, third, total - 2 * third), strict=True)
        rows = [conv_taps(m, role, width, length).reshape(1, -1) for role, width in thirds]
        return runs(reduce(partial(m.tracer.node, "concat"), rows).reshape(total, length), widths)
    return [conv_taps(m, role, width, length) for role, width in zip(roles, widths, strict=True)]


def delta_net(m: Builder, x: TracedTensor) -> TracedTensor:
    h, function = delta_heads(m), activation(m)
    widths = {"q": h.keys * h.key_size, "k": h.keys * h.key_size, "v": h.values * h.value_size}
    parts = (m.projection(f"linear_attn.{name}_proj", width) for name, width in widths.items())
    q, k, v = map(Channels, parts, taps(m, list(widths.values())))
    step, rate = log_decay(m, m.projection("linear_attn.a_proj", h.values))
    beta = m.linear(x, "linear_attn.b_proj", h.values).sigmoid()
    beta = beta * 2 if m.config.flag("linear_allow_neg_eigval") else beta
    queries, keys, values = q(x, function, h.keys), k(x, function, h.keys), v(x, function, h.values)
    y = queries.delta_rule(keys, values, step(x).softplus() * rate, beta)
    y = y.rms_norm(m.weight("linear_attn.o_norm.weight", h.value_size), 1e-5).merge_heads()
    return m.linear(y * m.linear(x, "linear_attn.g_proj", widths["v"]).silu(), "linear_attn.o_proj", m.hidden)


def either_norm(m: Builder, x: TracedTensor, *roles: str) -> TracedTensor:
    return norm(m, x, stored_as(m, *(f"{role}.weight" for role in roles)).removesuffix(".weight"))


def forward(m: Builder) -> TracedTensor:
    x, rotary = embedding(m), None if parameters(m).get("rope_theta") is None else rope(m)
    middle = ("feedforward_layer_norm", "post_attention_layernorm")
    for layer in m.layers():
        attends = layer % 4 == 3 or layer + 1 == m.depth < 4
        if layer_type(m, FULL if attends else LINEAR, (FULL, LINEAR)) == LINEAR:
            x = x + delta_net(m, either_norm(m, x, "attention_layer_norm", "input_layernorm"))
            x = x + gated_ffn(m, either_norm(m, x, *middle))
        else:
            y = attention(m, x, rotary, bias=m.config.flag("attention_bias"), qk_norm="whole")
            x = x + either_norm(m, y, *middle)
            x = x + norm(m, gated_ffn(m, x), "post_feedforward_layernorm")
    return head(m, norm(m, x, "norm"))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 100352, "hidden_size": 3840, "num_attention_heads": 30, "max_position_embeddings": 65536}
    | dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"))
    | {"linear_conv_kernel_dim": 4, "linear_allow_neg_eigval": True, "attention_bias": False, "layer_types": None},
    inert=("linear_a_log_min", "linear_a_log_max", "linear_dt_min", "linear_dt_max", "linear_dt_init_floor"),
    left_out={r"mtp\.": "the draft (MTP) head"},
)
