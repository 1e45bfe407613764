"""Mixtral: Mistral with softmax-routed experts. Its GGUF spelling is Llama's."""

from enginecheck.families.blocks.experts import experts, routing, stored_as
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import mistral
from enginecheck.program import TracedTensor

NAMES = {
    f"{module}.experts.{name}_proj.weight": f"{module}.experts.{stored}.weight"
    for module in ("block_sparse_moe", "mlp")
    for name, stored in {"gate": "w1", "up": "w3", "down": "w2"}.items()
}


def module(m: Builder) -> str:
    return stored_as(m, "block_sparse_moe.gate.weight", "mlp.gate.weight").partition(".")[0]


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    return experts(m, x, routing(m), m.config.size("intermediate_size"), module=module(m))


FAMILY = Family(
    decoder(mistral.mixer, ffn),
    defaults={**mistral.FAMILY.defaults, "rms_norm_eps": 1e-5, "sliding_window": None, "rope_theta": 1e6}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    inert=("router_jitter_noise",),
    aliases={"num_experts": "num_local_experts"},
    names=NAMES,
)
