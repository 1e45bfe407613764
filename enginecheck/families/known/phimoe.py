"""Phi-3.5-MoE: LayerNorm, and two experts a token, which SparseMixer chooses."""

from dataclasses import replace

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import banks, stored_as
from enginecheck.families.blocks.ffn import activation
from enginecheck.families.blocks.rope import Rotary, parameters, rope
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family, Norms
from enginecheck.families.known import llama, mixtral
from enginecheck.program import Rope, Routing, TracedTensor


def rotary(m: Builder) -> Rotary:
    """transformers works a scaled rope out once, for a short input, and then changes only its magnitude."""
    p, found = parameters(m), rope(m).rope
    if p.text("rope_type") == "default":
        return Rotary(found)
    short, long = p.positive("short_mscale"), p.positive("long_mscale")
    if m.context > (original := p.size("original_max_position_embeddings")):
        if short != long:
            what = f"rope whose magnitude changes after {original} tokens"
            m.refuse("attention.unknown", what, f"{p.prefix}long_mscale")
        if found.long != found.short and not m.layer:
            why = f"transformers ignores {p.prefix}long_factor in this family, and other engines apply it"
            m.findings.warn("config.rope-key", why, f"{p.prefix}long_factor")
    found = Rope(found.dims, found.theta) if found.scaling == "dynamic" else found
    return Rotary(replace(found, long=found.short, magnitude=short))


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    return attention(m, x, rotary(m), bias=c.flag("attention_bias"), window=c.optional_size("sliding_window"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    names = (f"{module}.{name}.weight" for module in ("block_sparse_moe", "mlp") for name in ("gate", "router"))
    router = stored_as(m, *names).removesuffix(".weight")
    how = Routing(2, "sparsemixer", normalize=False, jitter=c.number("router_jitter_noise", least=0))
    weights = m.linear(x, router, c.count("num_experts", least=2)).route(how)
    stored = banks(m, c.size("intermediate_size"), f"{router.partition('.')[0]}.experts")
    return x.experts(weights, stored, activation=activation(m))


def forward(m: Builder) -> TracedTensor:
    return head(m, pre_norm_layers(m, embedding(m), mixer, ffn), bias=m.config.flag("lm_head_bias"))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 32064, "intermediate_size": 6400, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "attention_bias": False, "lm_head_bias": False}
    | {"num_local_experts": 16, "router_jitter_noise": 0.01},
    inert=("num_experts_per_tok", "input_jitter_noise"),  # the router takes two, whatever the config says
    keys={"num_experts": "num_local_experts"},
    norms=Norms("layer", bias=True),
    names=mixtral.NAMES,
)
