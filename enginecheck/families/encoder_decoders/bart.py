"""BART: learned positions, biases, and a LayerNorm after each residual add."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from enginecheck.families.blocks import encoder_decoder as blocks
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.encoder import biased_ffn, dense, self_attention
from enginecheck.families.blocks.heads import label_count
from enginecheck.families.blocks.stream import norm, positioned
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.program import TracedTensor
from enginecheck.program.task import CLASSIFY_DECODED, EMBED, TEXT_TO_TEXT

HEAD = "//lm_head.weight"


def words(m: Builder, tied: Sequence[str]) -> TracedTensor:
    x = m.ids.embed(blocks.word_table(m, blocks.DECODER_WORDS if m.causal else blocks.ENCODER_WORDS, tied))
    return x * m.hidden**0.5 if m.config.flag("scale_embedding") else x


def layers(m: Builder, x: TracedTensor) -> TracedTensor:
    for _ in m.layers():
        x = norm(m, x + self_attention(m, x), "self_attn_layer_norm")
        if m.causal:
            x = norm(m, x + blocks.cross_attention(m, x, even_heads(m), "qkvo"), "encoder_attn_layer_norm")
        x = norm(m, x + biased_ffn(m, x), "final_layer_norm")
    return x


def word_logits(m: Builder, x: TracedTensor, tied: Sequence[str]) -> TracedTensor:
    bias = m.optional("//final_logits_bias", 1, m.vocabulary)
    return blocks.word_logits(m, x, tied, bias and bias.reshape(m.vocabulary))


def tied_tables(m: Builder) -> Sequence[str]:
    if not m.config.flag("tie_word_embeddings"):
        return ()
    return (blocks.SHARED, *[HEAD] * (m.task != CLASSIFY_DECODED), blocks.DECODER_WORDS, blocks.ENCODER_WORDS)


def stack(m: Builder, causal: bool) -> TracedTensor:
    blocks.start_stream(m, causal)
    return layers(m, norm(m, positioned(m, words(m, tied_tables(m)), offset=2), "embed_norm"))


def decoder(m: Builder) -> TracedTensor:
    """A classifier's decoder is fed the text again, one place later, and read at the last EOS."""
    c, x = m.config, stack(m, causal=True)
    blocks.pass_over_shared(m, tied_tables(m))
    if m.task != CLASSIFY_DECODED:
        return word_logits(m, x, tied_tables(m))
    for key in ("decoder_start_token_id", "eos_token_id"):
        if c.count(key) >= m.vocabulary:
            raise c.invalid(key, f"below the vocabulary's {m.vocabulary}")
    m.left_out[r"lm_head\.|final_logits_bias"] = "the head for words"
    count = label_count(m) if c.values.get("id2label") or c.given("num_labels") else 3
    x = dense(m, x.pool("last"), "//classification_head.dense", "tanh")
    return m.linear(x, "//classification_head.out_proj", count, bias=True)


def family(
    encoder: Callable[[Builder], TracedTensor], decoder: Callable[[Builder], TracedTensor], **fields: Any
) -> Family:
    """A family with BART's names for keys and tensors."""

    def stream(name: str, forward: Callable[[Builder], TracedTensor]) -> Family:
        sizes = {"num_hidden_layers": "layers", "num_attention_heads": "attention_heads"}
        keys = {key: f"{name}_{own}" for key, own in (sizes | {"intermediate_size": "ffn_dim"}).items()}
        modules = {"embed_norm": "layernorm_embedding", "norm": "layer_norm"}
        modules |= {"layers": "layers", "embed_positions": "embed_positions"}
        shared: dict[str, Any] = {
            "task": TEXT_TO_TEXT,
            "keys": keys | {"hidden_act": "activation_function"},
            "inert": INERT,
            "aliases": ALIASES,
            "norms": Norms("layer", 1e-5, bias=True),
            "names": {role: f"{name}.{own}" for role, own in modules.items()} | NAMES,
            "inert_tensors": (r"(model\.)?(en|de)coder\.version",),
        }
        return Family(forward, **shared | fields)

    return replace(stream("decoder", decoder), parts={"encoder": replace(stream("encoder", encoder), task=EMBED)})


INERT = ("encoder_layerdrop", "decoder_layerdrop", "init_std", "is_decoder", "num_labels")
NAMES = {"self_attn.o_proj": "self_attn.out_proj", "mlp.up_proj": "fc1", "mlp.down_proj": "fc2"}
ALIASES = {
    "num_attention_heads": "encoder_attention_heads",
    "hidden_size": "d_model",
    "num_hidden_layers": "encoder_layers",
}
DEFAULTS = {
    "vocab_size": 50265,
    "max_position_embeddings": 1024,
    "d_model": 1024,
    **{f"{name}_layers": 12 for name in ("encoder", "decoder")},
    **{f"{name}_ffn_dim": 4096 for name in ("encoder", "decoder")},
    **{f"{name}_attention_heads": 16 for name in ("encoder", "decoder")},
    "activation_function": "gelu",
    "scale_embedding": False,
    "tie_word_embeddings": True,
    "is_encoder_decoder": True,
}

FAMILY = family(
    lambda m: stack(m, causal=False),
    decoder,
    defaults=DEFAULTS | {"decoder_start_token_id": 2, "eos_token_id": 2},
    classifies=True,
)
