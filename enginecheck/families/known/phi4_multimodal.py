"""Phi-4-multimodal as transformers stores it: Phi-3, with the towers inside the text model."""

from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import phi3
from enginecheck.program import TracedTensor
from enginecheck.refusals import Attention

_ORIGINAL = "original_max_position_embeddings"


def forward(m: Builder) -> TracedTensor:
    if m.context > (most := m.config.size(_ORIGINAL)):
        what = f"a cache that generate() empties after {most} tokens, and does not fill again"
        advice = f"Check and serve with `--context {most}`."
        m.findings.refuse(Attention(0, what, code="attention.unknown", key=m.config.path(_ORIGINAL), advice=advice))
    return phi3.FAMILY.forward(m)


FAMILY = Family(
    forward,
    defaults={
        **phi3.FAMILY.defaults,
        "vocab_size": 200064,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
    },
    left_out={r"(model\.)?embed_tokens_extend\.": "the vision and audio towers"},
)
