"""The pieces of a vision transformer. Their roles have timm's names."""

from collections.abc import Mapping, Sequence

from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.rope import head_size
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder, Projection
from enginecheck.families.family import Norms
from enginecheck.program import Mask, TracedTensor
from enginecheck.program.task import CLASSIFY_IMAGES

NORMS = Norms("layer", "layer_norm_eps", bias=True)
BASE = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "num_channels": 3, "image_size": 224}
RESIZED_PATCHES = 64 * 64  # the default limit for a model that takes images of any size


def _pair(m: Builder, key: str) -> tuple[int, int]:
    if isinstance(m.config.get(key), int):
        return m.config.size(key), m.config.size(key)
    height, width = m.config.items(key, 2)
    if not all(type(each) is int and 0 < each < 1 << 20 for each in (height, width)):
        raise m.config.invalid(key, "a size, or a height and a width")
    return height, width


def patch_embedding(
    m: Builder, token: Sequence[int] | None, table: Sequence[int] = (), bias: bool = True, resize: bool = False
) -> TracedTensor:
    """The image's tokens. The class token, if there is one, and the positions are stored behind those leading axes."""
    c = m.config
    if c.given("is_causal") and c.flag("is_causal"):
        m.refuse("attention.unknown", "a causal mask over an image", "is_causal")
    channels, patch, image = c.size("num_channels"), _pair(m, "patch_size"), _pair(m, "image_size")
    grid = image[0] // patch[0], image[1] // patch[1]
    if 0 in grid or (resize and (grid[0] != grid[1] or patch[0] != patch[1])):
        raise c.invalid("image_size", "a square of whole square patches" if resize else "at least one patch")
    count = grid[0] * grid[1] + (token is not None)
    m.limit = max(count, RESIZED_PATCHES + 1) if resize else count
    return m.tracer.input("pixels", (channels, "height", "width")).patch_embed(
        m.weight("patch_embed.proj.weight", m.hidden, channels, *patch),
        m.weight("patch_embed.proj.bias", m.hidden) if bias else None,
        None if token is None else m.weight("cls_token", *token, m.hidden).reshape(m.hidden),
        m.weight("pos_embed", *table, count, m.hidden).reshape(count, m.hidden),
        grid,
        resize,
    )


def _fused_qkv(m: Builder, width: int, bias: bool) -> Projection:
    """One projection, also where Q, K and V are stored apart."""
    if "attn.q" not in m.family.names:
        return m.projection("attn.qkv", 3 * width, bias=bias)

    def joined(kind: str, *shape: int) -> TracedTensor:
        return m.tracer.stack([m.name(f"attn.{part}.{kind}") for part in "qkv"], shape).reshape(3 * width, *shape[1:])

    return Projection(joined("weight", width, m.hidden), joined("bias", width) if bias else None)


def _attention(m: Builder, x: TracedTensor, bias: bool) -> TracedTensor:
    count = m.config.size("num_attention_heads")
    width = count * head_size(m)
    if not width:
        raise m.config.invalid("num_attention_heads", f"at most the width of {m.hidden}")
    q, k, v = (each(x).split_heads(count) for each in _fused_qkv(m, width, bias).split(width, width, width))
    return m.linear(q.attend(k, v, mask=Mask(causal=False)).merge_heads(), "attn.proj", m.hidden, bias=True)


def _mlp(m: Builder, x: TracedTensor, width: int, gated: bool) -> TracedTensor:
    if gated:
        gate, up = m.projection("mlp.weights_in", 2 * width, bias=True).split(width, width)
        return m.linear(gate(x).silu() * up(x), "mlp.weights_out", m.hidden, bias=True)
    return m.linear(m.linear(x, "mlp.fc1", width, bias=True).activate(activation(m)), "mlp.fc2", m.hidden, bias=True)


def blocks(
    m: Builder, x: TracedTensor, width: int, qkv_bias: bool = True, layer_scale: bool = False, gated: bool = False
) -> TracedTensor:
    """All the layers, with an MLP of `width`."""
    for _ in m.layers():
        y = _attention(m, norm(m, x, "norm1"), qkv_bias)
        x = x + (y * m.weight("ls1.gamma", m.hidden) if layer_scale else y)
        y = _mlp(m, norm(m, x, "norm2"), width, gated)
        x = x + (y * m.weight("ls2.gamma", m.hidden) if layer_scale else y)
    return x


def classifier(m: Builder, x: TracedTensor, *parts: str) -> TracedTensor:
    """The class logits of a checkpoint that has such a head, from these parts of the tokens; otherwise `x`."""
    c = m.config
    named = c.get("architectures") if c.given("architectures") else None
    labels = c.get("id2label") if c.given("id2label") else None
    count = len(labels) if isinstance(labels, Mapping) else 2
    count = c.count("num_labels") if c.given("num_labels") else count
    if not count or not (m.has("//classifier.weight") or "ForImageClassification" in str(named)):
        return x
    m.task = CLASSIFY_IMAGES
    return m.linear(x.pool(*parts), "//classifier", count, bias=True)
