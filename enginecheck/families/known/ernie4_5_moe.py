"""ERNIE 4.5 MoE: rope on adjacent pairs, and softmax-routed experts that are chosen with a bias, beside shared ones."""

from enginecheck.families.blocks.attention import attention
from enginecheck.families.blocks.experts import experts, routing, stored_as, with_shared
from enginecheck.families.blocks.ffn import gated_ffn
from enginecheck.families.blocks.rope import rope
from enginecheck.families.blocks.stream import embedding, head, pre_norm_layers
from enginecheck.families.builder import Builder
from enginecheck.families.family import Family
from enginecheck.families.known import llama
from enginecheck.program import TracedTensor

_BIAS = "moe_statics.e_score_correction_bias"
_NEGLIGIBLE = 1e-10  # a floor this low on a sum of scores is, in float32, as good as adding it


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    return attention(m, x, rope(m, adjacent=True), bias=m.config.flag("use_bias"))


def ffn(m: Builder, x: TracedTensor) -> TracedTensor:
    c = m.config
    first, last = c.count("moe_layer_start_index"), c.count("moe_layer_end_index", least=-1)
    if (m.layer + 1) % c.size("moe_layer_interval") or m.layer < first or 0 <= last < m.layer:
        return gated_ffn(m, x, bias=c.flag("use_bias"))
    count, width, floor = c.size("num_experts"), c.size("moe_intermediate_size"), c.number("moe_norm_min", least=0)
    if floor > _NEGLIGIBLE:
        m.refuse("ffn.unknown", f"a floor of {floor:g} on the sum of the experts' weights", "moe_norm_min")
    bias = m.weight(stored_as(m, f"mlp.{_BIAS}", f"mlp.gate.{_BIAS}"), 1, count).reshape(count)
    routed = experts(m, x, routing(m, eps=floor), width, choice_bias=bias)
    shared = width * c.count("n_shared_experts")
    return with_shared(m, x, routed, shared, bias=c.flag("use_bias")) if shared else routed


def forward(m: Builder) -> TracedTensor:
    return head(m, pre_norm_layers(m, embedding(m), mixer, ffn), bias=m.config.flag("use_bias"))


FAMILY = Family(
    forward,
    defaults=llama.BASE
    | {"vocab_size": 103424, "hidden_size": 2560, "intermediate_size": 12288, "num_hidden_layers": 28}
    | {"num_attention_heads": 20, "num_key_value_heads": 4, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5}
    | {"tie_word_embeddings": True, "rope_theta": 5e5, "use_bias": False, "moe_norm_min": 1e-12}
    | {"moe_num_experts": 64, "moe_k": 6, "moe_intermediate_size": 1536, "moe_num_shared_experts": 2}
    | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1},
    inert=("num_nextn_predict_layers", "num_mtp_layers"),
    keys={"n_shared_experts": "moe_num_shared_experts"},
    aliases={"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k"},
    left_out={r"(model\.)?mtp[._]": "the draft (MTP) head"},
)
