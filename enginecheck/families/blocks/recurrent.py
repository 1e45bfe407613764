"""The token mixers that carry a state of fixed size: Gated DeltaNet, Mamba-2 and the short convolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.stream import epsilon
from enginecheck.families.builder import Builder, Projection
from enginecheck.program import TracedTensor
from enginecheck.program.attributes import float32

NO_STEP_LIMITS = (0.0, math.inf)


class Channels(NamedTuple):
    """A projection with the convolution of its outputs."""

    projection: Projection
    taps: TracedTensor
    bias: TracedTensor | None = None

    def __call__(self, x: TracedTensor, function: str, heads: int) -> TracedTensor:
        return self.projection(x).causal_conv(self.taps, self.bias).activate(function).split_heads(heads)


def conv_taps(m: Builder, role: str, channels: int, length: int) -> TracedTensor:
    """A depthwise convolution as [channels, length]. Conversion to GGUF drops torch's middle axis."""
    if m.gguf:
        return m.weight(f"{role}.weight", channels, length)
    if m.mlx:
        return m.weight(f"{role}.weight", channels, length, 1).squeeze(2)
    return m.weight(f"{role}.weight", channels, 1, length).squeeze(1)


def runs(whole: TracedTensor, widths: Sequence[int]) -> list[TracedTensor]:
    """The first axis cut into runs of these widths."""
    return [whole.narrow(0, sum(widths[:index]), width) for index, width in enumerate(widths)]


def convolved(m: Builder, role: str, parts: Sequence[Projection], length: int, bias: bool = False) -> list[Channels]:
    """Each of several projections with its share of the one convolution that runs over them all."""
    widths = [part.weight.size(0) for part in parts]
    taps = runs(conv_taps(m, role, sum(widths), length), widths)
    shifts = runs(m.weight(f"{role}.bias", sum(widths)), widths) if bias else [None] * len(parts)
    return list(map(Channels, parts, taps, shifts))


def _by_head(m: Builder, role: str, heads: int, column: bool = False) -> TracedTensor:
    return m.weight(role, heads, 1).squeeze(1) if column and m.gguf else m.weight(role, heads)


def _rate(m: Builder, role: str, heads: int, column: bool = False) -> TracedTensor:
    """-exp(A_log), which conversion to GGUF works out."""
    stored = _by_head(m, role, heads, column)
    return stored if m.gguf else -stored.exp()


def _biased(step: Projection, bias: TracedTensor) -> Projection:
    return step._replace(bias=step.bias + bias if step.bias else bias)


class DeltaHeads(NamedTuple):
    """How many key heads and value heads a DeltaNet has, and how wide each is."""

    keys: int
    values: int
    key_size: int
    value_size: int


def log_decay(m: Builder, step: Projection) -> tuple[Projection, TracedTensor]:
    """A DeltaNet's step with its bias, and the rate by which the step's softplus gives the log of a head's decay."""
    heads = step.weight.size(0)
    return _biased(step, m.weight("linear_attn.dt_bias", heads)), _rate(m, "linear_attn.A_log", heads)


def _delta_heads(m: Builder) -> DeltaHeads:
    c = m.config
    keys, values, size = (c.size(f"linear_{key}") for key in ("num_key_heads", "num_value_heads", "key_head_dim"))
    if values % keys:
        raise c.invalid("linear_num_value_heads", f"a multiple of the {keys} key heads")
    if m.gguf and c.size("linear_inner_size") != values * size:
        raise c.invalid("linear_inner_size", f"{values * size}: llama.cpp needs value heads as wide as key heads")
    return DeltaHeads(keys, values, size, size if m.gguf else c.size("linear_value_head_dim"))


def _delta_inputs(m: Builder, h: DeltaHeads, by_head: bool) -> list[Projection]:
    """Queries, keys, values, the output gate, beta and the step. A GGUF may have them fused or apart."""
    keys, values, groups = h.keys * h.key_size, h.values * h.value_size, h.keys if by_head else 1

    def fused(name: str, *widths: int) -> list[Projection]:
        whole = m.projection(f"linear_attn.in_proj_{name}", sum(widths))._replace(scale=None)
        return whole.split(*(width // groups for width in widths), groups=groups)

    def apart(name: str, width: int) -> Projection:
        return m.projection(f"linear_attn.in_proj_{name}", width)

    if not m.gguf and "linear_attn.in_proj_all" in m.family.names and not m.has("linear_attn.in_proj_qkv.weight"):
        return fused("all", keys, keys, values, values, h.values, h.values)
    if m.has("linear_attn.in_proj_qkvz.weight") if m.gguf else by_head:
        found = fused("qkvz", keys, keys, values, values)
    else:
        found = [*apart("qkv", 2 * keys + values).split(keys, keys, values), apart("z", values)]
    if by_head or (m.gguf and m.has("linear_attn.in_proj_ba.weight")):
        return found + fused("ba", h.values, h.values)
    return [*found, apart("b", h.values), apart("a", h.values)]


def delta_net(m: Builder, x: TracedTensor, by_head: bool = False, gating: str = "silu") -> TracedTensor:
    """Gated DeltaNet. With `by_head`, its inputs are two matrices that hold each key head's parts in turn."""
    h, function, eps = _delta_heads(m), activation(m), epsilon(m)
    *inputs, gate, beta, step = _delta_inputs(m, h, by_head)
    q, k, v = convolved(m, "linear_attn.conv1d", inputs, m.config.size("linear_conv_kernel_dim"))
    step, rate = log_decay(m, step)
    out = m.projection("linear_attn.out_proj", m.hidden, h.values * h.value_size)
    if m.gguf and not by_head and 1 < h.keys < h.values:
        # Conversion orders the value heads round-robin over the key heads; here those of one key head are adjacent.
        order = (1, h.values // h.keys, h.keys)
        v = Channels(v.projection.regroup(*order), v.taps.regroup(0, *order))
        gate, beta, step = (each.regroup(*order) for each in (gate, beta, step))
        rate, out = rate.regroup(0, *order), out._replace(weight=out.weight.regroup(1, *order))
    queries, keys, values = q(x, function, h.keys), k(x, function, h.keys), v(x, function, h.values)
    y = queries.delta_rule(keys, values, step(x).softplus() * rate, beta(x).sigmoid(), eps if m.gguf else 1e-6)
    y = y.rms_norm(m.weight("linear_attn.norm.weight", h.value_size), eps)
    return out(y.merge_heads() * gate(x).activate(gating))


def mamba_head_size(m: Builder, inner: int | None = None) -> int:
    """The `inner` width, which is `expand` times the stream's by default, over the heads. A stated size must agree."""
    c = m.config
    heads, inner = c.size("num_heads"), inner or c.size("expand") * m.hidden
    if inner % heads:
        raise c.invalid("num_heads", f"a divisor of the inner width, {inner}")
    if not m.gguf and c.get("mamba_d_head") not in ("auto", inner // heads):
        raise c.invalid("mamba_d_head", f"the inner width over the heads, {inner // heads}")
    return inner // heads


def amplified(projection: Projection, factor: float) -> Projection:
    """A projection with no stored scale, its outputs times `factor`."""
    if factor == 1:
        return projection
    scale = projection.weight.tracer.node("constant", value=float32(factor), shape=(1,))
    return Projection(projection.weight, projection.bias and projection.bias * factor, scale)


def mamba2(
    m: Builder,
    x: TracedTensor,
    size: int,
    *,
    normed: bool = True,
    out_bias: bool | None = None,
    factors: Sequence[float] = (1, 1, 1, 1, 1),
) -> TracedTensor:
    """Mamba-2 with heads of `size`. `factors` multiply the gate, the values, B, C and the step as they are projected.

    Keys and tensors are asked for by the names that the `mamba2` family has.
    """
    c = m.config
    heads, groups = c.size("num_heads"), c.size("n_groups")
    if heads % groups:
        raise c.invalid("n_groups", f"a divisor of the {heads} heads")
    low, high = c.limits("time_step_limit")
    if low > 0 or high < math.inf:
        what = "limits on the time step, which transformers applies in one pass and not in cached decoding"
        m.refuse("mixer.unknown", what, "time_step_limit")
    inner, state, bias = heads * size, groups * c.size("state_size"), c.flag("use_bias")
    widths = (inner, inner, state, state, heads)
    gate, *inputs, step = map(amplified, m.projection("mixer.in_proj", sum(widths), bias=bias).split(*widths), factors)
    values, into, out_of = convolved(m, "mixer.conv1d", inputs, c.size("conv_kernel"), c.flag("use_conv_bias"))
    function = activation(m, "mamba_hidden_act" if c.knows("mamba_hidden_act") else "hidden_act")
    dt = _biased(step, m.weight("mixer.dt_bias", heads))(x).softplus()
    rate, skip = _rate(m, "mixer.A_log", heads, column=True), _by_head(m, "mixer.D", heads, column=True)
    y = values(x, function, heads).scan(dt, into(x, function, groups), out_of(x, function, groups), rate, skip)
    y = y.merge_heads() * gate(x).silu()
    y = _grouped_norm(m, y, "mixer.norm.weight", groups) if normed else y
    return m.linear(y, "mixer.out_proj", m.hidden, bias if out_bias is None else out_bias)


def _grouped_norm(m: Builder, y: TracedTensor, role: str, groups: int) -> TracedTensor:
    shape = (groups, y.size() // groups)
    gain = m.weight(role, *shape) if m.gguf else m.weight(role, y.size())
    if groups == 1:
        return y.rms_norm(gain.reshape(y.size()), epsilon(m))
    return y.split_heads(groups).rms_norm(gain.reshape(shape), epsilon(m)).merge_heads()


def short_conv(m: Builder, x: TracedTensor, length: int, bias: bool = False) -> TracedTensor:
    """A convolution of `length` taps, with a gate before it and one after."""
    before, after, values = m.projection("conv.in_proj", 3 * m.hidden, bias=bias).split(*[m.hidden] * 3)
    shifts = m.weight("conv.conv.bias", m.hidden) if bias else None
    y = (before(x) * values(x)).causal_conv(conv_taps(m, "conv.conv", m.hidden, length), shifts)
    return m.linear(after(x) * y, "conv.out_proj", m.hidden, bias)
