"""Mamba 1's mixer. Keys and tensors are asked for by the names that the `mamba` family has."""

from collections.abc import Callable

from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.recurrent import convolved
from enginecheck.families.builder import Builder
from enginecheck.program import TracedTensor

InnerNorm = Callable[[Builder, TracedTensor, str], TracedTensor]
"""The norm of the step, B or C, given its role."""

GGUF_KEYS = {
    "conv_kernel": "ssm.conv_kernel",
    "inner_size": "ssm.inner_size",
    "state_size": "ssm.state_size",
    "time_step_rank": "ssm.time_step_rank",
}
GGUF_NAMES = {
    **{f"mixer.{name}_proj": f"ssm_{name}" for name in ("in", "x", "dt", "out")},
    **{f"mixer.{name}_layernorm": f"ssm_{name}_norm" for name in ("dt", "b", "c")},
    "mixer.conv1d": "ssm_conv1d",
    "mixer.A_log": "ssm_a",
    "mixer.D": "ssm_d",
}


def inner_width(m: Builder) -> int:
    """`expand` times the stream's width. llama.cpp has no other factor than 2."""
    c = m.config
    if m.gguf and c.size("inner_size") != 2 * m.hidden:
        raise c.invalid("inner_size", f"twice the width, {2 * m.hidden}, for llama.cpp")
    return 2 * m.hidden if m.gguf else c.size("expand") * m.hidden


def mamba(m: Builder, x: TracedTensor, inner: int, inner_norm: InnerNorm | None = None) -> TracedTensor:
    """One block of `inner` channels."""
    c = m.config
    state, bias = c.size("state_size"), c.flag("use_bias")
    rank = -(-m.hidden // 16) if not m.gguf and c.get("time_step_rank") == "auto" else c.size("time_step_rank")
    values, gate = m.projection("mixer.in_proj", 2 * inner, bias=bias).split(inner, inner)
    (channels,) = convolved(m, "mixer.conv1d", [values], c.size("conv_kernel"), c.flag("use_conv_bias"))
    heads = channels(x, activation(m), inner)
    selections = m.projection("mixer.x_proj", rank + 2 * state, inner).split(rank, state, state)
    parts = [each(heads.merge_heads()) for each in selections]
    if inner_norm:
        parts = [inner_norm(m, y, f"mixer.{name}_layernorm") for y, name in zip(parts, ("dt", "b", "c"), strict=True)]
    step, into, out_of = parts
    dt, stored = m.linear(step, "mixer.dt_proj", inner, bias=True).softplus(), m.weight("mixer.A_log", inner, state)
    rate = stored if m.gguf else -stored.exp()
    y = heads.scan(dt, into.split_heads(1), out_of.split_heads(1), rate, m.weight("mixer.D", inner))
    return m.linear(y.merge_heads() * gate(x).silu(), "mixer.out_proj", m.hidden, bias)
