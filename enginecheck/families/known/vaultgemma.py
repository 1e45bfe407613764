"""VaultGemma: Gemma 2 without the norms after its blocks."""

from dataclasses import replace

from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.known import gemma2
from enginecheck.program import TracedTensor


def forward(m: Builder) -> TracedTensor:
    x = pre_norm_layers(m, embedding(m, scale=m.hidden**0.5), gemma2.mixer, gated_ffn)
    return head(m, x, softcap=gemma2.logit_cap(m))


FAMILY = replace(
    gemma2.FAMILY,
    forward=forward,
    defaults={key: value for key, value in gemma2.FAMILY.defaults.items() if key != "use_bidirectional_attention"},
    names={"post_attention_layernorm": "pre_feedforward_layernorm"},
    gguf=None,
)
