"""The GGUF architecture `t5encoder`. The tensors that a layer stores decide its FFN and its bias by distance."""

from enginecheck.families.blocks.attention import heads
from enginecheck.families.blocks.ffn import gated_ffn, plain_ffn
from enginecheck.families.blocks.pooling import sentence_embedding
from enginecheck.families.blocks.stream import embedding, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.program import Buckets, Mask, Relative, TracedTensor
from enginecheck.program.task import EMBED

_DISTANCE = 128  # at which the buckets end


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    c, h = m.config, heads(m)
    if (count := c.count("buckets", least=4)) // 2 >= _DISTANCE:
        raise c.invalid("buckets", f"less than {2 * _DISTANCE}")
    role = "attn_rel_b.weight" if m.has("attn_rel_b.weight") else "/enc.blk.0.attn_rel_b.weight"
    relative = Relative(Buckets("t5", count, _DISTANCE), m.weight(role, count, h.q))
    q, k, v = (
        x.linear(m.weight(f"self_attn.{name}_proj.weight", number * h.size, m.hidden)).split_heads(number)
        for name, number in zip("qkv", (h.q, h.kv, h.kv), strict=True)
    )
    y = q.attend(k, v, 1.0, Mask(causal=False), relative=relative).merge_heads()
    return m.linear(y, "self_attn.o_proj", m.hidden)


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    if m.has("mlp.gate_proj.weight"):
        return gated_ffn(m, x, function="gelu_tanh", scales=False)
    return plain_ffn(m, x, function="relu", scales=False)


def forward(m: Builder) -> TracedTensor:
    if m.has("output.weight"):
        m.inert["output.weight"] = (m.vocabulary, m.hidden)
    return sentence_embedding(m, pre_norm_layers(m, embedding(m), mixer, ffn))


FAMILY = Family(
    forward,
    task=EMBED,
    defaults={},
    gguf=Gguf(
        keys={"buckets": "attention.relative_buckets_count"},
        names={"layers": "enc.blk", "norm": "enc.output_norm", "self_attn.o_proj": "attn_o"},
    ),
)
ARCHITECTURE = Architecture("t5encoder", "t5", family=FAMILY)
