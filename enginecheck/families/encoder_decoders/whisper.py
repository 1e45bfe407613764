"""Whisper: two convolutions over a window of log-mel frames, and BART's blocks with a norm before each."""

from dataclasses import replace

from enginecheck.families.blocks import encoder_decoder as blocks
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.encoder import biased_ffn
from enginecheck.families.blocks.stream import norm, positioned
from enginecheck.families.builder import Builder
from enginecheck.families.encoder_decoders import bart
from enginecheck.program import Mask, TracedTensor
from enginecheck.program.task import FEATURES, TRANSCRIBE

BIASED = "qvo"
TAPS = 3


def self_attention(m: Builder, x: TracedTensor) -> TracedTensor:
    heads = even_heads(m).q
    q, k, v = (m.linear(x, f"self_attn.{name}_proj", m.hidden, name in BIASED).split_heads(heads) for name in "qkv")
    return m.linear(q.attend(k, v, mask=Mask(m.causal)).merge_heads(), "self_attn.o_proj", m.hidden, bias=True)


def layers(m: Builder, x: TracedTensor) -> TracedTensor:
    for _ in m.layers():
        x = x + self_attention(m, norm(m, x, "self_attn_layer_norm"))
        if m.causal:
            x = x + blocks.cross_attention(m, norm(m, x, "encoder_attn_layer_norm"), even_heads(m), BIASED)
        x = x + biased_ffn(m, norm(m, x, "final_layer_norm"))
    return norm(m, x, "norm")


def encoder(m: Builder) -> TracedTensor:
    blocks.start_stream(m, causal=False)
    x = m.tracer.input(FEATURES, (2 * m.limit, m.config.size("num_mel_bins")))
    for stride in (1, 2):
        weight = m.weight(f"encoder.conv{stride}.weight", m.hidden, x.size(), TAPS).reshape(m.hidden, -1)
        x = x.neighbours(TAPS, stride).linear(weight, m.weight(f"encoder.conv{stride}.bias", m.hidden)).gelu()
    return layers(m, x + m.weight("embed_positions.weight", m.limit, m.hidden))


def decoder(m: Builder) -> TracedTensor:
    blocks.start_stream(m, causal=True)
    tied = (blocks.DECODER_WORDS, "//proj_out.weight") if m.config.flag("tie_word_embeddings") else ()
    x = positioned(m, m.ids.embed(blocks.word_table(m, blocks.DECODER_WORDS, tied)))
    return blocks.word_logits(m, layers(m, x), tied)


_BASE = bart.family(
    encoder,
    decoder,
    task=TRANSCRIBE,
    defaults={
        "vocab_size": 51865,
        "num_mel_bins": 80,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "d_model": 384,
        **{f"{name}_layers": 4 for name in ("encoder", "decoder")},
        **{f"{name}_ffn_dim": 1536 for name in ("encoder", "decoder")},
        **{f"{name}_attention_heads": 6 for name in ("encoder", "decoder")},
        "activation_function": "gelu",
        "tie_word_embeddings": True,
        "is_encoder_decoder": True,
    },
    inert=(
        *bart.INERT,
        *("scale_embedding", "use_weighted_layer_sum", "classifier_proj_size", "median_filter_width"),
        *("apply_spec_augment", "suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "max_length"),
        *(f"mask_{axis}_{what}" for axis in ("time", "feature") for what in ("prob", "length", "min_masks")),
    ),
    aliases=bart.ALIASES | {"num_key_value_heads": "encoder_attention_heads"},
    heads=("proj_out",),
)
_ENCODER = _BASE.parts["encoder"]

FAMILY = replace(
    _BASE,
    keys={**_BASE.keys, "max_position_embeddings": "max_target_positions"},
    parts={"encoder": replace(_ENCODER, keys={**_ENCODER.keys, "max_position_embeddings": "max_source_positions"})},
)
