"""What encoder-decoders share: attention to the encoder's output, and one table of words for up to three uses."""

from collections.abc import Sequence

from enginecheck.families.blocks.attention import HeadSizes
from enginecheck.families.builder import Builder
from enginecheck.program import Mask, TracedTensor
from enginecheck.program.task import SOURCE
from enginecheck.refusals import Program

SHARED, ENCODER_WORDS, DECODER_WORDS = "/shared.weight", "/encoder.embed_tokens.weight", "/decoder.embed_tokens.weight"
_TRIMS = ("decoder_sliding_window", "decoder_attention_chunk_size", "decoder_layer_types")


def start_stream(m: Builder, causal: bool) -> None:
    """Set the mask of the encoder or the decoder, and refuse the keys that would make transformers do otherwise."""
    c, m.causal = m.config, causal
    if c.given("is_causal") and c.get("is_causal") is not None and c.flag("is_causal") != causal:
        what = "a decoder without its causal mask" if causal else "a causal mask in an encoder"
        m.refuse("attention.unknown", f"{what}, which only some kernels apply", "is_causal")
    for key in _TRIMS if causal else ():
        if c.given(key) and c.get(key) is not None:
            why = f"{key} trims transformers' cache, and not its mask"
            m.findings.refuse(Program(why, code="program.stray-key", key=key))
    if causal and not c.flag("is_encoder_decoder"):
        raise c.invalid("is_encoder_decoder", "true, or transformers generates without the encoder")


def cross_attention(
    m: Builder, x: TracedTensor, h: HeadSizes, biased: str = "", scale: float | None = None
) -> TracedTensor:
    """Attention to all of the encoder's output. `biased` has the letters of the projections with a bias."""
    source = m.tracer.input(SOURCE, (SOURCE, m.hidden))
    q, k, v = (
        m.linear(each, f"encoder_attn.{name}_proj", h.q * h.size, name in biased).split_heads(h.q)
        for name, each in zip("qkv", (x, source, source), strict=True)
    )
    y = q.attend(k, v, scale, Mask(causal=False)).merge_heads()
    return m.linear(y, "encoder_attn.out_proj", m.hidden, "o" in biased)


def word_table(m: Builder, role: str, tied: Sequence[str]) -> TracedTensor:
    """The table in `role`. If it is one of the `tied` and is not stored, the first of those that is serves for it."""
    stored = [each for each in tied if m.has(each)]
    if role in tied and role not in stored:
        role = (stored or tied)[0]
    return m.weight(role, m.vocabulary, m.hidden)


def pass_over_shared(m: Builder, tied: Sequence[str]) -> None:
    """Where each use has a table of its own, transformers loads the shared one and computes nothing with it."""
    if m.has(SHARED) and (SHARED not in tied or all(map(m.has, tied))):
        m.inert[m.name(SHARED)] = m.tensors[m.name(SHARED)].shape


def word_logits(m: Builder, x: TracedTensor, tied: Sequence[str], bias: TracedTensor | None = None) -> TracedTensor:
    """The decoder's head."""
    role = f"//{m.family.heads[0]}.weight"
    weight, table = word_table(m, role, tied), word_table(m, DECODER_WORDS, tied)
    if role in tied and weight is not table:
        m.tied_copy = weight.attrs["name"], table.attrs["name"]
    return x.linear(weight, bias)
