"""Kimi Delta Attention: the gated delta rule, with a decay for each channel of a key."""

from enginecheck.families.blocks.experts import stored_as
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.recurrent import Channels, conv_taps, runs
from enginecheck.families.blocks.stream import epsilon
from enginecheck.families.builder import Builder
from enginecheck.program import TracedTensor


def forget_role(m: Builder, module: str, name: str) -> str:
    """transformers loads the decay's tensors from the mixer itself, or from its `forget_gate`."""
    return stored_as(m, f"{module}.{name}", f"{module}.forget_gate.{name}")


def by_channel(by_head: TracedTensor, size: int) -> TracedTensor:
    """A value for each head, repeated for each of its `size` channels."""
    ones = by_head.tracer.node("constant", value=1.0, shape=(1, size))
    return (by_head.reshape(-1, 1) * ones).reshape(-1)


def padded(m: Builder, role: str, *shape: int) -> TracedTensor:
    """A tensor whose leading axes of length 1 a GGUF may lack, since ggml does not count them."""
    rank = len(m.tensors[m.name(role)].shape) if m.gguf and m.has(role) else len(shape)
    return m.weight(role, *(shape[-rank:] if set(shape[:-rank]) == {1} else shape))


def _taps(m: Builder, module: str, width: int, length: int) -> list[TracedTensor]:
    if m.gguf:
        return [
            padded(m, f"{module}.{name}_conv1d.weight", 1, width, 1, length).reshape(width, length) for name in "qkv"
        ]
    if m.has(f"{module}.conv1d.weight"):
        return runs(conv_taps(m, f"{module}.conv1d", 3 * width, length), [width] * 3)
    return [conv_taps(m, f"{module}.{name}_conv1d", width, length) for name in "qkv"]


def kimi_delta(
    m: Builder, x: TracedTensor, module: str, decay: TracedTensor, gate: TracedTensor, length: int
) -> TracedTensor:
    """One block, with convolutions of `length` taps. `decay` is [tokens, heads, size], and `gate` as wide."""
    heads, size, function = decay.size(-2), decay.size(), activation(m)
    parts = (m.projection(f"{module}.{name}_proj", heads * size) for name in "qkv")
    q, k, v = (each(x, function, heads) for each in map(Channels, parts, _taps(m, module, heads * size, length)))
    y = q.delta_rule(k, v, decay, m.linear(x, f"{module}.b_proj", heads).sigmoid(), epsilon(m) if m.gguf else 1e-6)
    y = y.rms_norm(m.weight(f"{module}.o_norm.weight", size), epsilon(m))
    return m.linear(y.merge_heads() * gate.sigmoid(), f"{module}.o_proj", m.hidden)
