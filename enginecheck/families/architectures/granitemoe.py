"""The GGUF architecture `granitemoe`: Granite that always has rope, with experts and perhaps a shared FFN."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.experts import experts, routing, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture
from enginecheck.families.known import granite, granitemoeshared
from enginecheck.program import TracedTensor


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    if not c.count("num_experts"):
        return gated_ffn(m, x)
    routed, width = experts(m, x, routing(m), c.size("intermediate_size")), c.count("shared_intermediate_size")
    return with_shared(m, x, routed, width) if width else routed


GGUF = replace(
    granite.GGUF,
    keys={**granite.GGUF.keys, "use_rope": None, "shared_intermediate_size": "expert_shared_feed_forward_length"},
    defaults={**granite.GGUF.defaults, "shared_intermediate_size": 0},
    counts=("shared_intermediate_size",),
)
FAMILY = replace(granitemoeshared.FAMILY, forward=partial(granite.forward, ffn=ffn), gguf=GGUF)
ARCHITECTURE = Architecture("granitemoe", "granitemoeshared", family=FAMILY)
