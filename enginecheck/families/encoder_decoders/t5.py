"""T5, with v1.1, Flan and ByT5: a bias by distance in place of positions, unscaled scores, and RMSNorm."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from enginecheck.families.blocks import encoder_decoder as blocks
from enginecheck.families.blocks.attention import HeadSizes, attention
from enginecheck.families.blocks.ffn import activation, gated_ffn, plain_ffn
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import UNLIMITED, Builder
from enginecheck.families.classes import declared
from enginecheck.families.config import Config
from enginecheck.families.family import Family, Norms
from enginecheck.program import Buckets, Relative, TracedTensor
from enginecheck.program.task import EMBED, TEXT_TO_TEXT

CONTEXT = 4096  # T5 has no limit of its own, so a longer context is there for the asking
HEAD = "//lm_head.weight"
TABLES = (blocks.SHARED, blocks.ENCODER_WORDS, blocks.DECODER_WORDS)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    """The two keys that transformers derives from `feed_forward_proj` override it once they are saved."""
    c = m.config
    kind, _, name = c.text("feed_forward_proj").rpartition("-")
    if kind not in ("", "gated"):
        raise c.invalid("feed_forward_proj", "an activation, with or without gated- before it")
    key = "dense_act_fn" if c.given("dense_act_fn") else "feed_forward_proj"
    name = c.get(key) if c.given("dense_act_fn") else "gelu_new" if (kind, name) == ("gated", "gelu") else name
    function = activation(m, key, Config({key: name}, {}))
    if c.flag("is_gated_act") if c.given("is_gated_act") else kind:
        return gated_ffn(m, x, module="gated", function=function)
    return plain_ffn(m, x, function=function)


def relative(m: Builder, heads: int, each_layer: bool) -> Relative:
    c = m.config
    count = c.count("relative_attention_num_buckets", least=4)
    distance = c.count("relative_attention_max_distance", least=count // 2 + 1)
    name = f"/{m.spell('layers')}.{m.layer * each_layer}.layer.0.SelfAttention.relative_attention_bias.weight"
    return Relative(Buckets("t5-causal" if m.causal else "t5", count, distance), m.weight(name, count, heads))


def stack(m: Builder, words: TracedTensor, each_layer: bool) -> TracedTensor:
    """The encoder or the decoder. All layers have the first one's bias, unless `each_layer` has its own."""
    count, x = m.config.size("num_heads"), m.ids.embed(words)
    h = HeadSizes(count, count, m.config.size("d_kv"))
    m.limit = CONTEXT if m.context == UNLIMITED else max(CONTEXT, m.context)
    for _ in m.layers():
        y = norm(m, x, "layer.0.layer_norm")
        x = x + attention(m, y, None, shape=h, scale=1.0, relative=relative(m, count, each_layer))
        if m.causal:
            x = x + blocks.cross_attention(m, norm(m, x, "layer.1.layer_norm"), h, scale=1.0)
        x = x + ffn(m, norm(m, x, "ffn_norm"))
    return norm(m, x, "norm")


def encoder(m: Builder, each_layer: bool) -> TracedTensor:
    blocks.start_stream(m, causal=False)
    return stack(m, blocks.word_table(m, blocks.ENCODER_WORDS, (*TABLES, HEAD)), each_layer)


def decoder(m: Builder, each_layer: bool, scaled: bool) -> TracedTensor:
    """A config that unties the head also turns off the scale before it, unless it has a key for that."""
    c = m.config
    blocks.start_stream(m, causal=True)
    untied = c.get("tie_word_embeddings") is False
    tied = TABLES if untied and (m.has(HEAD) or not declared(c.values).is_bare) else (*TABLES, HEAD)
    blocks.pass_over_shared(m, tied)
    logits = blocks.word_logits(m, stack(m, blocks.word_table(m, blocks.DECODER_WORDS, tied), each_layer), tied)
    if scaled and (c.flag("scale_decoder_outputs") if c.given("scale_decoder_outputs") else not untied):
        return logits / math.sqrt(m.hidden)
    m.tied_copy = None  # transformers saves every T5 as tied, but a head without the scale is its own
    return logits


def with_decoder_depth(values: Mapping[str, Any], layers: int) -> tuple[Mapping[str, Any], str]:
    if values.get("num_decoder_layers") is not None:
        return values, ""
    return {**values, "num_decoder_layers": values.get("num_layers", layers)}, ""


def names(stream: str, ffn_place: int) -> dict[str, str]:
    dense = f"layer.{ffn_place}.DenseReluDense"
    return {
        "layers": f"{stream}.block",
        "norm": f"{stream}.final_layer_norm",
        "ffn_norm": f"layer.{ffn_place}.layer_norm",
        **{f"self_attn.{name}_proj": f"layer.0.SelfAttention.{name}" for name in "qkvo"},
        **{f"encoder_attn.{name}_proj": f"layer.1.EncDecAttention.{name[0]}" for name in ("q", "k", "v", "out")},
        **{"mlp.up_proj": f"{dense}.wi", "gated.gate_proj": f"{dense}.wi_0", "gated.up_proj": f"{dense}.wi_1"},
        **dict.fromkeys(("mlp.down_proj", "gated.down_proj"), f"{dense}.wo"),
    }


DEFAULTS = {
    "vocab_size": 32128,
    "d_model": 512,
    "d_kv": 64,
    "d_ff": 2048,
    "num_layers": 6,
    "num_heads": 8,
    "relative_attention_num_buckets": 32,
    "relative_attention_max_distance": 128,
    "layer_norm_epsilon": 1e-6,
    "feed_forward_proj": "relu",
    "tie_word_embeddings": True,
    "is_encoder_decoder": True,
    "is_decoder": False,
}


def family(name: str, defaults: Mapping[str, Any], each_layer: bool = False, scaled: bool = True) -> Family:
    """T5 or a relative, whose classes start with `name`."""
    first = Family(
        partial(encoder, each_layer=each_layer),
        task=EMBED,
        defaults=defaults,
        inert=("dropout_rate", "initializer_factor", "num_decoder_layers", "scale_decoder_outputs"),
        keys={"intermediate_size": "d_ff"},
        aliases={
            "hidden_size": "d_model",
            "num_attention_heads": "num_heads",
            "num_hidden_layers": "num_layers",
            "head_dim": "d_kv",
        },
        norms=Norms(eps="layer_norm_epsilon"),
        names=names("encoder", 1),
        bodies=("", "transformer."),
        classes=(f"{name}Encoder", f"{name}With"),
    )
    return replace(
        first,
        forward=partial(decoder, each_layer=each_layer, scaled=scaled),
        task=TEXT_TO_TEXT,
        keys={**first.keys, "num_hidden_layers": "num_decoder_layers"},
        names=names("decoder", 2),
        inert_tensors=(
            r"(transformer\.)?decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
        ),
        section=partial(with_decoder_depth, layers=defaults["num_layers"]),
        parts={"encoder": first},
        encoder_alone=True,
    )


FAMILY = family("T5", DEFAULTS)
