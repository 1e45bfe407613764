"""The GGUF architecture `bitnet`: the first BitNet b1.58, which has SiLU and a tied head."""

from enginecheck.families.blocks.stream import decoder
from enginecheck.families.family import Architecture, Family, Gguf
from enginecheck.families.known import bitnet
from enginecheck.families.spelling import OPTIONAL_BIASES

FAMILY = Family(
    decoder(bitnet.mixer, bitnet.ffn),
    defaults={"hidden_act": "silu", "attention_bias": False},
    gguf=Gguf(
        names={"self_attn.attn_sub_norm": "attn_sub_norm", "mlp.ffn_sub_norm": "ffn_sub_norm"},
        head="tied",
        partial_rope=True,
        separate_qkv=True,
        unbiased=OPTIONAL_BIASES,
    ),
)
ARCHITECTURE = Architecture("bitnet", "bitnet", family=FAMILY)
