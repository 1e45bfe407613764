"""MPNet: RoBERTa without token types, and with one relative-position bias for all its layers."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.encoder import embeddings, layers, self_attention, task_head
from enginecheck.families.builder import Builder
from enginecheck.families.encoders import bert, roberta
from enginecheck.program import Buckets, Relative, TracedTensor

BUCKETS = Buckets("t5", 32, 128)  # whatever the config says, as is the padding id


def forward(m: Builder) -> TracedTensor:
    c = m.config
    rows = c.count("relative_attention_num_buckets", least=BUCKETS.count)
    bias = m.weight("encoder.relative_attention_bias.weight", rows, c.size("num_attention_heads"))
    mixer = partial(self_attention, relative=Relative(BUCKETS, bias.narrow(0, 0, BUCKETS.count)))
    return task_head(m, layers(m, embeddings(m, types=False, padding=1), mixer), roberta.classify, roberta.fill)


FAMILY = replace(
    roberta.FAMILY,
    forward=forward,
    defaults=bert.BASE | {"vocab_size": 30527, "relative_attention_num_buckets": 32},
    names=bert.NAMES
    | {f"self_attn.{name}_proj": f"attention.attn.{name}" for name in "qkvo"}
    | {"attention_norm": "attention.LayerNorm"},
    bodies=("mpnet.", ""),
)
