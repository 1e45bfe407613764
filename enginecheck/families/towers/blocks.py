"""The pieces that towers share. Their roles have the names of SigLIP's in transformers."""

import re
from collections.abc import Callable, Iterator
from functools import reduce

from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.rope import head_size
from enginecheck.families.blocks.stream import norm
from enginecheck.families.config import Config, ConfigError
from enginecheck.families.towers.builder import TowerBuilder
from enginecheck.program import TracedTensor, towers

Sublayer = Callable[[TowerBuilder, TracedTensor], TracedTensor]
Rotary = Callable[[TracedTensor], TracedTensor]


def convolved(m: TowerBuilder, patches: TracedTensor, role: str, bias: bool, *frames: int) -> TracedTensor:
    """The patches through a convolution whose stride is its size."""
    size = m.config.size("patch_size")
    weight = m.weight(f"{role}.weight", m.hidden, m.config.size("num_channels"), *frames, size, size)
    return patches.linear(weight.reshape(m.hidden, -1), m.weight(f"{role}.bias", m.hidden) if bias else None)


def rope(m: TowerBuilder, layout: towers.RopeLayout, kinds: tuple[str, ...] = ("default", "axial")) -> Rotary:
    """Rope over rows and columns. transformers reads the type "default" as "axial" in these towers."""
    c = m.config
    key = "rope_scaling" if c.given("rope_scaling") and c.block("rope_scaling") else "rope_parameters"
    values = c.block(key) if c.given(key) else {}
    defaults = {"rope_theta": c.get("rope_theta"), "rope_type": values.get("type", kinds[0])}
    block = Config(values, defaults, f"{c.path(key)}.")
    if kinds[1:] and block.text("rope_type") not in kinds:
        raise block.invalid("rope_type", "axial")
    theta = block.positive("rope_theta")
    return lambda x: towers.axial_rope(x, m.grid, theta, layout)


def attention(
    m: TowerBuilder,
    x: TracedTensor,
    rotary: Rotary | None = None,
    *,
    bias: bool = True,
    fused: bool = False,
    window: int | None = None,
) -> TracedTensor:
    """Attention over the picture, whose heads divide the stream."""
    count = m.config.size("num_attention_heads")
    if m.hidden % count:
        raise m.config.invalid("num_attention_heads", f"a divisor of the width of {m.hidden}")
    if fused:
        projections = m.projection("self_attn.qkv", 3 * m.hidden, bias=bias).split(*[m.hidden] * 3)
    else:
        projections = [m.projection(f"self_attn.{name}_proj", m.hidden, bias=bias) for name in "qkv"]
    q, k, v = (each(x).split_heads(count) for each in projections)
    if rotary:
        q, k = rotary(q), rotary(k)
    mixed = towers.patch_attend(q, k, v, m.grid, head_size(m) ** -0.5, window)
    return m.linear(mixed.merge_heads(), "self_attn.out_proj", m.hidden, bias)


def mlp(m: TowerBuilder, x: TracedTensor, width: int | None = None, function: str | None = None) -> TracedTensor:
    """Two projections with biases, around an activation."""
    y = m.linear(x, "mlp.fc1", width or m.config.size("intermediate_size"), bias=True)
    return m.linear(y.activate(function or activation(m)), "mlp.fc2", m.hidden, bias=True)


def layers(m: TowerBuilder, x: TracedTensor, mixer: Sublayer = attention, ffn: Sublayer = mlp) -> list[TracedTensor]:
    """The stream before the first layer and after each, as transformers' `hidden_states`."""
    states = [x]
    for _ in m.layers():
        x = x + mixer(m, norm(m, x, "layer_norm1"))
        states.append(x := x + ffn(m, norm(m, x, "layer_norm2")))
    return states


def feature_layers(m: TowerBuilder, states: list[TracedTensor]) -> Iterator[TracedTensor]:
    """The states that `vision_feature_layer` names. Any later layers are left out."""
    key = "vision_feature_layer"
    chosen = [m.outer.get(key)] if type(m.outer.get(key)) is int else m.outer.items(key)
    if not chosen or not all(type(each) is int and -len(states) <= each < len(states) for each in chosen):
        raise m.outer.invalid(key, f"a layer from {-len(states)} to {m.depth}, or a list of those")
    last = max(each % len(states) for each in chosen)
    if not last:
        raise ConfigError(key, f"{key} names no layer but the embedding", "program.unlowered")
    for layer in range(last, m.depth):
        m.left_out[re.escape(f"{m.layer_prefix}{layer}.")] = "what follows the tower's feature layer"
    return (states[each] for each in chosen)


def side_by_side(features: Iterator[TracedTensor]) -> TracedTensor:
    """The rows of each, joined."""
    return reduce(towers.concat, features)


def two_layer_projector(m: TowerBuilder, x: TracedTensor) -> TracedTensor:
    """LLaVA's projector."""
    bias, width = m.outer.flag("multimodal_projector_bias"), m.text.hidden
    function = activation(m, "projector_hidden_act", m.outer)
    y = m.linear(x, m.projector("linear_1"), width, bias).activate(function)
    return m.linear(y, m.projector("linear_2"), width, bias)


def attending_layers(m: TowerBuilder, windowed_only: bool = False) -> tuple[int, ...]:
    """The language model's layers that attend, or those with a window."""
    found = (node for node in m.text_graph if node.op == "attend" and (node.attrs["mask"].window or not windowed_only))
    return tuple(sorted(m.text.tracer.layers[node] for node in found))
