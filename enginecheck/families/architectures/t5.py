"""The GGUF architecture `t5`, which mT5 and UMT5 become too. Its tensors choose the FFN, and its head has no scale."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.encoder_decoder import cross_attention
from enginecheck.families.blocks.ffn import gated_ffn, plain_ffn
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.program import Buckets, Relative, TracedTensor
from enginecheck.program.task import EMBED, TEXT_TO_TEXT

_DISTANCE = 128  # at which the buckets end; the converter drops the config's own


def table(m: Builder) -> TracedTensor:
    return m.weight("/embed_tokens.weight", m.vocabulary, m.hidden)


def relative(m: Builder, count: int, buckets: int) -> Relative:
    """A layer without a bias of its own has the first layer's."""
    role = "attn_rel_b.weight" if m.has("attn_rel_b.weight") else f"/{m.layer_prefix}0.attn_rel_b.weight"
    return Relative(Buckets("t5-causal" if m.causal else "t5", buckets, _DISTANCE), m.weight(role, buckets, count))


def stack(m: Builder, causal: bool) -> TracedTensor:
    c, x, m.causal = m.config, m.ids.embed(table(m)), causal
    if (buckets := c.count("relative_attention_num_buckets", least=4)) >= 2 * _DISTANCE:
        raise c.invalid("relative_attention_num_buckets", f"below {2 * _DISTANCE}")
    if not c.flag("decoder_is_causal"):
        m.refuse("attention.unknown", "a decoder without its causal mask", "decoder_is_causal")
    for _ in m.layers():
        if (h := heads(m)).kv != h.q:
            raise c.invalid("num_key_value_heads", f"the same as the {h.q} heads")
        x = x + attention(m, norm(m, x, "input_layernorm"), None, scale=1.0, relative=relative(m, h.q, buckets))
        if causal:
            x = x + cross_attention(m, norm(m, x, "cross_attn_norm"), h, scale=1.0)
            if m.has(unused := "cross_attn_rel_b.weight") and m.tensors[m.name(unused)].shape == (buckets, h.q):
                m.inert[m.name(unused)] = (buckets, h.q)
        y = norm(m, x, "post_attention_layernorm")
        gated = m.has("mlp.gate_proj.weight")
        x = x + (gated_ffn(m, y, function="gelu_tanh") if gated else plain_ffn(m, y, function="relu"))
    return norm(m, x, "norm")


def decoder(m: Builder) -> TracedTensor:
    c = m.config
    if c.count("pooling_type"):
        raise c.invalid("pooling_type", "0, or llama.cpp pools the encoder's output before the decoder reads it")
    if c.given("decoder_layers"):
        if not 0 < (depth := c.count("decoder_layers")) <= m.depth:
            raise c.invalid("decoder_layers", f"from 1 to the encoder's {m.depth} blocks, which llama.cpp caches")
        m.depth = depth
    x = stack(m, causal=True)
    return m.linear(x, "//output", m.vocabulary) if m.has("//output.weight") else x.linear(table(m))


def spelled(stream: str) -> Gguf:
    names = {"layers": f"{stream}.blk", "norm": f"{stream}.output_norm", "self_attn.o_proj": "attn_o"}
    return Gguf(
        keys={
            "decoder_layers": "decoder_block_count",
            "decoder_start_token_id": "decoder_start_token_id",
            "relative_attention_num_buckets": "attention.relative_buckets_count",
            "decoder_is_causal": "attention.causal",
            "is_causal": None,
        },
        defaults={"decoder_start_token_id": 0, "decoder_is_causal": True},
        names=names | {f"encoder_attn.{name}_proj": f"cross_attn_{name[0]}" for name in ("q", "k", "v", "out")},
        unbiased=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        separate_qkv=True,
        unscaled=("self_attn", "mlp"),
        counts=("decoder_start_token_id",),
    )


ENCODER = Family(lambda m: stack(m, causal=False), task=EMBED, defaults={}, gguf=spelled("enc"))
FAMILY = replace(ENCODER, forward=decoder, task=TEXT_TO_TEXT, gguf=spelled("dec"), parts={"encoder": ENCODER})
ARCHITECTURE = Architecture("t5", "t5", family=FAMILY)
