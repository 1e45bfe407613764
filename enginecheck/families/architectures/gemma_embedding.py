"""The GGUF architecture `gemma-embedding`: Gemma 3 without a causal mask, with up to two matrices after the pooling."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.layers import slides
from enginecheck.families.blocks.rope import head_size
from enginecheck.families.builder import Builder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import gemma2, gemma3_text
from enginecheck.families.spelling import WINDOW_KEYS
from enginecheck.program import TracedTensor
from enginecheck.program.task import EMBED

_SIZES = ("dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    sliding, reach = slides(m, 6), m.config.count("sliding_window") // 2
    rotary = gemma3_text.layer_rope(m, sliding, head_size(m))
    return attention(m, x, rotary, qk_norm="head", window=reach if sliding else None)


def projected(m: Builder, x: TracedTensor) -> TracedTensor:
    """The Dense modules of sentence-transformers. llama.cpp gives an embedding as wide as the stream."""
    c = m.config
    for key in (_SIZES[0], _SIZES[3]):
        if c.count(key) not in (0, m.hidden):
            raise c.invalid(key, f"the width of the stream, {m.hidden}")
    stored = [name for name in ("dense_2", "dense_3") if m.has(f"{name}.weight")]
    if stored and not c.count("pooling_type"):
        raise c.invalid("pooling_type", f"a pooling, whose result {stored[0]} takes")
    for name, key in (("dense_2", _SIZES[1]), ("dense_3", _SIZES[2])):
        if name in stored and len(stored) == 1 and c.count(key) != m.hidden:
            raise c.invalid(key, f"the width of the stream, {m.hidden}, without the other matrix")
    if "dense_2" in stored:
        x = m.linear(x, "dense_2", c.size(_SIZES[1]))
    if "dense_3" in stored:
        x = x.linear(m.weight("dense_3.weight", m.hidden, c.size(_SIZES[2])))
    return x


def forward(m: Builder) -> TracedTensor:
    m.causal = False
    if m.has("output.weight"):
        m.inert["output.weight"] = (m.vocabulary, m.hidden)
    return projected(m, gemma2.forward(m, mixer, lambda _: None))


FAMILY = Family(
    forward,
    task=EMBED,
    defaults={"hidden_act": "gelu_pytorch_tanh"},
    norms=gemma2.FAMILY.norms,
    gguf=Gguf(
        keys={key: key for key in _SIZES},
        defaults=dict.fromkeys(_SIZES, 0),
        inert=("final_logit_softcapping", "rope.freq_base", "rope.freq_base_swa"),  # a theta that no layer has
        names=gemma2.SANDWICH_NAMES,
        partial_rope=True,
        unscaled=("mlp.",),
        counts=_SIZES,
    ),
)
ARCHITECTURE = Architecture("gemma-embedding", "gemma3_text", reads=WINDOW_KEYS, family=FAMILY)
