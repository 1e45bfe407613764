"""The two ends of the residual stream, its norms, and the commonest ways to put layers on it."""

from collections.abc import Callable

from enginecheck.families.builder import Builder
from enginecheck.families.family import Norms
from enginecheck.program import TracedTensor
from enginecheck.program.task import GENERATE

Sublayer = Callable[[Builder, TracedTensor], TracedTensor]

LAYER_NORM = Norms("layer", "layer_norm_eps", bias=True)


def epsilon(m: Builder, style: Norms | None = None) -> float:
    """The epsilon of a norm."""
    eps = (style or m.family.norms).eps
    return m.config.number(eps, least=0) if isinstance(eps, str) else eps


def norm(m: Builder, x: TracedTensor, role: str | None, style: Norms | None = None, axes: int = 1) -> TracedTensor:
    """The family's norm over the last axis. The gain spans the last `axes`; with no `role` there is no gain."""
    style = style or m.family.norms
    shape = [x.size(axis) for axis in range(-axes, 0)]
    gain = m.weight(f"{role}.weight", *shape) if role else None
    if gain and style.plus_one and not m.gguf:
        gain = gain + 1
    if style.kind == "rms":
        return x.rms_norm(gain, epsilon(m, style))
    return x.layer_norm(gain, m.weight(f"{role}.bias", *shape) if role and style.bias else None, epsilon(m, style))


def head_role(m: Builder) -> str:
    """Of the names that the head may have, that which is stored."""
    heads = ("output",) if m.gguf else m.family.heads
    stored = (name for part in ("weight", "bias") for name in heads if f"{name}.{part}" in m.tensors)
    return "//" + next(stored, heads[0])


def _tied(m: Builder) -> bool:
    if m.gguf:
        return m.gguf.head == "tied" or (m.gguf.head == "optional" and not m.has("//output.weight"))
    return m.config.knows("tie_word_embeddings") and m.config.flag("tie_word_embeddings")


def _table(m: Builder) -> TracedTensor:
    """Of a tied pair, transformers lets the one that is stored serve as both."""
    role, head = "/embed_tokens.weight", f"{head_role(m)}.weight"
    return m.weight(
        head if not m.gguf and _tied(m) and m.has(head) and not m.has(role) else role, m.vocabulary, m.hidden
    )


def embedding(m: Builder, scale: float = 1.0) -> TracedTensor:
    """The start of the stream."""
    x = m.ids.embed(_table(m))
    return x if scale == 1 else x * scale


def positioned(m: Builder, x: TracedTensor, offset: int = 0) -> TracedTensor:
    """The embedding plus learned positions, whose table starts with `offset` unused rows."""
    table = m.weight("embed_positions.weight", m.config.size("max_position_embeddings") + offset, m.hidden)
    return x + m.ids.positions(offset).embed(table)


def head(
    m: Builder,
    x: TracedTensor,
    scale: float = 1.0,
    softcap: float | None = None,
    bias: bool = False,
    outputs: int | None = None,
) -> TracedTensor:
    """The logits, from the stream after its final norm. A decoder with another task has that task's head instead.

    An untied head may have fewer `outputs` than the embedding has rows.
    """
    if m.task != GENERATE:
        from enginecheck.families.blocks.heads import decoder_head

        return decoder_head(m, x)
    role, table = head_role(m), _table(m)
    projection = m.projection(role, outputs or m.vocabulary, bias=bias)
    if _tied(m) and (m.gguf or not m.has(f"{role}.weight")):
        projection = projection._replace(weight=table, scale=None)
    elif _tied(m) and projection.weight is not table:
        m.tied_copy = projection.weight.attrs["name"], table.attrs["name"]
    logits = projection(x) if scale == 1 else projection(x) * scale
    return logits if softcap is None else logits.softcap(softcap)


def pre_norm_layers(m: Builder, x: TracedTensor, mixer: Sublayer, ffn: Sublayer) -> TracedTensor:
    """Layers with a norm before each block, and the final norm."""
    for _ in m.layers():
        x = x + mixer(m, norm(m, x, "input_layernorm"))
        x = x + ffn(m, norm(m, x, "post_attention_layernorm"))
    return norm(m, x, "norm")


def parallel_layers(
    m: Builder, x: TracedTensor, mixer: Sublayer, ffn: Sublayer, norms: tuple[str, str] = ("input_layernorm",) * 2
) -> TracedTensor:
    """Layers whose two blocks both read the layer's input, by default through one norm, and the final norm."""
    for _ in m.layers():
        x = x + (mixer(m, norm(m, x, norms[0])) + ffn(m, norm(m, x, norms[1])))
    return norm(m, x, "norm")


def decoder(mixer: Sublayer, ffn: Sublayer) -> Callable[[Builder], TracedTensor]:
    """The whole forward pass of a family that differs from Llama only inside its blocks."""
    return lambda m: head(m, pre_norm_layers(m, embedding(m), mixer, ffn))


def sandwich(m: Builder, x: TracedTensor, block: Sublayer, before: str, after: str) -> TracedTensor:
    """What a block with a norm on each side adds to the stream."""
    return norm(m, block(m, norm(m, x, before)), after)
