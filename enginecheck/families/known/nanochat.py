"""nanochat: norms without gains, also on the embedding and after rope, which turns the other way; squared ReLU."""

from dataclasses import replace

from enginecheck.families.blocks.attention import heads, mask, projections
from enginecheck.families.blocks.ffn import plain_ffn
from enginecheck.families.blocks.rope import Rotary, rope
from enginecheck.families.blocks.stream import embedding, head, norm
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    h, bias, rotary = heads(m), m.config.flag("attention_bias"), Rotary(replace(rope(m).rope, reverse=True))
    q, k, v = (each(x).split_heads(n) for each, n in zip(projections(m, h, bias), (h.q, h.kv, h.kv), strict=True))
    y = norm(m, rotary(q), None).attend(norm(m, rotary(k), None), v, mask=mask(m))
    return m.linear(y.merge_heads(), "self_attn.o_proj", m.hidden, bias)


def forward(m: Builder) -> TracedTensor:
    x = norm(m, embedding(m), None)
    for _ in m.layers():
        x = x + mixer(m, norm(m, x, None))
        x = x + plain_ffn(m, norm(m, x, None))
    return head(m, norm(m, x, None), softcap=m.config.optional_positive("final_logit_softcapping"))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 50304, "hidden_size": 768, "intermediate_size": 8192, "num_hidden_layers": 12}
    | {"num_attention_heads": 6, "hidden_act": "relu2", "attention_bias": False, "final_logit_softcapping": 15.0},
    names={"mlp.up_proj": "mlp.fc1", "mlp.down_proj": "mlp.fc2"},
)
