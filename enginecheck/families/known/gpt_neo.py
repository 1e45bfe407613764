"""GPT-Neo: GPT-2 with unscaled scores, separate Q, K and V, and a window in its local layers."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.classic import even_heads
from enginecheck.families.blocks.stream import LAYER_NORM
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import gpt2
from enginecheck.program import TracedTensor


def kind_of_layer(m: Builder) -> object:
    """`attention_types` lists pairs of a pattern and how often it repeats. Its expansion wins if it is stored."""
    c = m.config
    if c.given("attention_layers"):
        return c.items("attention_layers", m.depth)[m.layer]
    kinds: list[object] = []
    for run in [[["global", "local"], 12]] if c.get("attention_types") is None else c.items("attention_types"):
        match run:
            case [list(pattern), int(times)] if len(kinds) + len(pattern) * abs(times) <= m.depth:
                kinds += pattern and pattern * times
            case _:
                kinds = []
                break
    if len(kinds) != m.depth:
        raise c.invalid("attention_types", f"patterns and their counts for {m.depth} layers")
    return kinds[m.layer]


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, kind = m.config, kind_of_layer(m)
    if kind not in ("global", "local"):
        raise c.invalid("attention_layers" if c.given("attention_layers") else "attention_types", "global or local")
    window = c.count("window_size", least=2) if kind == "local" else None
    return attention(m, x, None, shape=even_heads(m), out_bias=True, scale=1, window=window)


FAMILY = Family(
    lambda m: gpt2.forward(m, mixer),
    defaults={"vocab_size": 50257, "max_position_embeddings": 2048, "hidden_size": 2048, "num_layers": 24}
    | {"num_heads": 16, "intermediate_size": None, "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5}
    | {"attention_types": None, "attention_layers": None, "window_size": 256, "tie_word_embeddings": True},
    keys={"hidden_act": "activation_function", "layer_norm_eps": "layer_norm_epsilon"},
    aliases={"num_attention_heads": "num_heads", "num_hidden_layers": "num_layers"},
    norms=LAYER_NORM,
    names={**gpt2.FAMILY.names, "self_attn": "attn.attention", "self_attn.o_proj": "attn.attention.out_proj"},
    bodies=gpt2.FAMILY.bodies,
    inert_tensors=(r"(transformer\.)?h\.\d+\.attn\.attention\.(masked_)?bias",),
)
