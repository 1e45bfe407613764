"""ModernBERT: pre-norm layers with rope and a gated FFN, of which most see only a window on both sides."""

from dataclasses import replace

from enginecheck.families.blocks import ranking
from enginecheck.families.blocks.attention import attention, heads
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.encoder import class_logits, summed_embeddings, task_head, word_logits
from enginecheck.families.blocks.ffn import activation, gated_ffn
from enginecheck.families.blocks.heads import span_logits
from enginecheck.families.blocks.layers import FULL, SLIDING, layer_type
from enginecheck.families.blocks.rope import by_layer_type, from_gguf
from enginecheck.families.blocks.stream import norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Gguf, Norms
from enginecheck.program import TracedTensor
from enginecheck.program.task import EMBED

NORMS = Norms("layer", "layer_norm_eps")


def layer_norm(m: Builder, x: TracedTensor, role: str) -> TracedTensor:
    return norm(m, x, role, replace(NORMS, bias=m.config.flag("norm_bias")))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = m.config, even_heads(m)
    every = c.size("global_attn_every_n_layers") if c.get("layer_types") is None else 1
    kind = layer_type(m, SLIDING if m.layer % every else FULL)
    if c.given("head_dim") and c.size("head_dim", h.size) != h.size:
        raise c.invalid("head_dim", f"the width of a head, {h.size}")
    thetas = {FULL: c.get("global_rope_theta"), SLIDING: c.get("local_rope_theta")}
    rotary = by_layer_type(m, kind, h.size, thetas, scaled=(FULL, SLIDING))
    reach = c.count("sliding_window") if c.given("sliding_window") else c.count("local_attention") // 2
    window = reach if kind == SLIDING else None
    return attention(m, x, rotary, shape=h, bias=c.flag("attention_bias"), fused="stacked", window=window)


def gguf_mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = m.config, even_heads(m)
    if heads(m) != h or m.has("self_attn.q_proj.weight") or m.has("self_attn.qkv_proj.bias"):
        raise c.invalid("num_attention_heads", "of equal heads, in one matrix without a bias")
    width, local = c.count("sliding_window"), c.positive("rope_local_base_freq", 10000.0)
    if isinstance(c.get("sliding_window_pattern"), int):
        period = c.count("sliding_window_pattern")
        sliding = not period or m.layer % period
    else:
        sliding = c.items("sliding_window_pattern", m.depth)[m.layer]
    rotary = from_gguf(m, h.size, local, factor=1.0) if width and sliding else from_gguf(m, h.size)
    return attention(m, x, rotary, shape=h, fused="stacked", window=width // 2 if width and sliding else None)


def transform(m: Builder, x: TracedTensor) -> TracedTensor:
    """The start of every head."""
    x = m.linear(x, "//head.dense", m.hidden, m.config.flag("classifier_bias"))
    return layer_norm(m, x.activate(activation(m, "classifier_activation")), "//head.norm")


def classify(m: Builder, x: TracedTensor) -> TracedTensor:
    if (pooling := m.config.text("classifier_pooling")) not in ("cls", "mean"):
        raise m.config.invalid("classifier_pooling", "cls or mean")
    return class_logits(m, transform(m, x.pool("first" if pooling == "cls" else "all")))


def forward(m: Builder) -> TracedTensor:
    x = layer_norm(m, summed_embeddings(m, m.hidden, types=False, positions=False), "embed_norm")
    for layer in m.layers():
        normed = layer or (m.gguf and m.has("input_layernorm.weight"))
        x = x + (gguf_mixer if m.gguf else mixer)(m, layer_norm(m, x, "input_layernorm") if normed else x)
        y = layer_norm(m, x, "post_attention_layernorm")
        x = x + gated_ffn(m, y, bias=m.config.flag("mlp_bias"), fused=True, scales=False)
    x = layer_norm(m, x, "norm")
    if m.gguf:
        if activation(m) not in ("gelu", "gelu_tanh", "silu"):
            raise m.config.invalid("hidden_act", "a GELU or SiLU")
        return ranking.gguf_head(m, x, ("cls.weight", "cls.norm.weight"))
    return task_head(
        m,
        x,
        classify,
        fill=lambda m, x: word_logits(m, transform(m, x), bias=m.config.flag("decoder_bias")),
        tag=lambda m, x: class_logits(m, transform(m, x)),
        answer=lambda m, x: span_logits(m, transform(m, x), "//classifier"),
    )


FAMILY = Family(
    forward,
    task=EMBED,
    defaults={"vocab_size": 50368, "hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22}
    | {"num_attention_heads": 12, "hidden_activation": "gelu", "max_position_embeddings": 8192, "norm_eps": 1e-5}
    | dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), False)
    | {"layer_types": None, "global_attn_every_n_layers": 3, "local_attention": 128}
    | {"global_rope_theta": 160000.0, "local_rope_theta": 10000.0, "decoder_bias": True, "tie_word_embeddings": True}
    | {"classifier_pooling": "cls", "classifier_activation": "gelu"},
    inert=(
        *("initializer_cutoff_factor", "deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index"),
        *("reference_compile", "repad_logits_with_grad", "gradient_checkpointing", "num_labels"),
    ),
    keys={"hidden_act": "hidden_activation", "layer_norm_eps": "norm_eps"},
    norms=NORMS,
    names={"embed_tokens": "embeddings.tok_embeddings", "embed_norm": "embeddings.norm", "norm": "final_norm"}
    | {"input_layernorm": "attn_norm", "self_attn.qkv_proj": "attn.Wqkv", "self_attn.o_proj": "attn.Wo"}
    | {"post_attention_layernorm": "mlp_norm", "mlp.gate_up_proj": "mlp.Wi", "mlp.down_proj": "mlp.Wo"},
    heads=("decoder",),
    gguf=Gguf(
        keys=ranking.KEYS | {"hidden_act": "hidden_activation"},
        defaults=ranking.DEFAULTS
        | {"classifier_pooling": 1, "classifier_activation": "gelu", "hidden_act": "gelu"}
        | {"sliding_window": 0, "sliding_window_pattern": 3},
        inert=("rope.freq_base",),  # where every layer has a window
    ),
)
