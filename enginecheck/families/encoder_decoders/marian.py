"""Marian: BART with sinusoids for positions, no norm after the embedding, and one vocabulary or two."""

from collections.abc import Sequence

from enginecheck.families.blocks import encoder_decoder as blocks
from enginecheck.families.blocks.stream import positioned
from enginecheck.families.builder import Builder
from enginecheck.families.encoder_decoders import bart
from enginecheck.program import TracedTensor


def tied_tables(m: Builder) -> Sequence[str]:
    tied = bart.tied_tables(m)
    return tied if m.config.flag("share_encoder_decoder_embeddings") else tied[1:3]


def stack(m: Builder, causal: bool) -> TracedTensor:
    """Older checkpoints store the sinusoids, and transformers then uses those."""
    blocks.start_stream(m, causal)
    x = bart.words(m, tied_tables(m))
    if m.has("embed_positions.weight"):
        return bart.layers(m, positioned(m, x))
    return bart.layers(m, x + m.ids.positions().embed(m.tracer.node("sinusoids", shape=(m.limit, m.hidden))))


def decoder(m: Builder) -> TracedTensor:
    c = m.config
    own = c.count("decoder_vocab_size", 0) or m.vocabulary
    if c.flag("share_encoder_decoder_embeddings") and own != m.vocabulary:
        raise c.invalid("decoder_vocab_size", f"the {m.vocabulary} words that it shares with the encoder")
    m.vocabulary = own
    blocks.pass_over_shared(m, tied_tables(m))
    return bart.word_logits(m, stack(m, causal=True), tied_tables(m))


FAMILY = bart.family(
    lambda m: stack(m, causal=False),
    decoder,
    defaults=bart.DEFAULTS
    | {"vocab_size": 58101, "decoder_vocab_size": None, "share_encoder_decoder_embeddings": True},
    classes=("MarianMT",),
)
