"""The GGUF architecture `ernie4_5-moe`, in which every layer after the first dense ones has experts."""

from dataclasses import replace

from enginecheck.families.blocks.experts import experts, routing, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import decoder
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Gguf
from enginecheck.families.known import ernie4_5_moe
from enginecheck.program import TracedTensor

_BIAS = "mlp.gate.e_score_correction_bias"


def choice_bias(m: Builder) -> TracedTensor | bool:
    """Conversion keeps it as a matrix of one row, which ggml does not tell from a vector."""
    if m.has(_BIAS) and len(m.tensors[m.name(_BIAS)].shape) == 2:
        count = m.config.size("num_experts")
        return m.weight(_BIAS, 1, count).reshape(count)
    return m.has(_BIAS)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    interval = c.size("moe_layer_interval")
    if m.layer < c.count("moe_layer_start_index"):
        return gated_ffn(m, x)
    if (m.layer + 1) % interval:
        raise c.invalid("moe_layer_interval", "1: llama.cpp loads no dense FFN between the layers with experts")
    routed = experts(m, x, routing(m), c.size("moe_intermediate_size"), choice_bias=choice_bias(m))
    return with_shared(m, x, routed, width) if (width := c.count("shared_intermediate_size")) else routed


GGUF = Gguf(
    keys={"moe_layer_interval": "interleave_moe_layer_step", "moe_layer_start_index": "leading_dense_block_count"}
    | {"shared_intermediate_size": "expert_shared_feed_forward_length"},
    defaults={"moe_layer_start_index": 0, "shared_intermediate_size": 0},
    inert=("expert_shared_count", "feed_forward_length"),  # the second where no layer is dense
    counts=("moe_intermediate_size", "shared_intermediate_size", "num_experts", "num_experts_per_tok"),
    unscaled=("mlp.",),
)
FAMILY = replace(ernie4_5_moe.FAMILY, forward=decoder(ernie4_5_moe.mixer, ffn), gguf=GGUF)
ARCHITECTURE = Architecture("ernie4_5-moe", "ernie4_5_moe", ("rope.dimension_sections",), FAMILY)
