"""EXAONE 3: Llama under GPT-2's names, which transformers renames as it loads them into Llama's classes."""

from dataclasses import replace

from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor

NAMES = {
    **{"embed_tokens": "wte", "layers": "h", "norm": "ln_f"},
    **{"input_layernorm": "ln_1", "post_attention_layernorm": "ln_2"},
    **{"self_attn": "attn.attention", "self_attn.o_proj": "attn.attention.out_proj"},
    **{"mlp.gate_proj": "mlp.c_fc_0", "mlp.up_proj": "mlp.c_fc_1", "mlp.down_proj": "mlp.c_proj"},
}


def forward(m: Builder) -> TracedTensor:
    if m.tensors and not any(name.startswith("transformer.") for name in m.tensors):
        m.respell(replace(m.family, names={}, bodies=llama.FAMILY.bodies))
    return llama.FAMILY.forward(m)


FAMILY = Family(
    forward,
    defaults={**llama.FAMILY.defaults, "vocab_size": 102400, "intermediate_size": 14336, "num_key_value_heads": 8}
    | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 5e5},
    aliases={
        "num_layers": "num_hidden_layers",
        "layer_norm_epsilon": "rms_norm_eps",
        "activation_function": "hidden_act",
    },
    classes=("Llama",),
    names=NAMES,
    bodies=("transformer.",),
    more_bodies=(),
    more_heads=("model.lm_head",),
    inert_tensors=(r"transformer\.(h\.\d+\.attn\.attention\.)?rotary\.inv_freq",),
)
