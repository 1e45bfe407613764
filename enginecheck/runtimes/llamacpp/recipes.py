"""What the converter writes for each family, by the class in `architectures` that makes it choose that family."""

import math
from collections.abc import Callable
from typing import NamedTuple

from enginecheck.families.blocks.layers import FULL, LINEAR, SLIDING
from enginecheck.runtimes.llamacpp import tensors
from enginecheck.runtimes.llamacpp.converter_config import ORIGINAL, Settings, Unconvertible
from enginecheck.runtimes.llamacpp.header import (
    HEAD,
    KV_HEADS,
    LAYER_EPS,
    RMS_EPS,
    SIZES,
    THETA,
    Header,
    Row,
    llama3_divisors,
    usual_keys,
)

_WINDOW: Row = ("attention.sliding_window", "u32", "sliding_window")
_VOCABULARY: Row = ("vocab_size", "u32", "vocab_size")
_EXPERT_WIDTH: Row = ("expert_feed_forward_length", "u32", "moe_intermediate_size")
_ROUTED: tuple[Row, ...] = (
    ("expert_count", "u32", "n_routed_experts"),
    ("expert_shared_count", "u32", "n_shared_experts"),
    ("expert_weights_scale", "f32", "routed_scaling_factor"),
    _EXPERT_WIDTH,
)


def _share(s: Settings, otherwise: float) -> float:
    share = s.get("rope.partial_rotary_factor")
    return otherwise if share is None else float(share)


def _llama(h: Header, s: Settings) -> None:
    if "draft_vocab_size" in s.values and s.depth == 1:
        raise Unconvertible(s.path("draft_vocab_size"), "it takes the model for an EAGLE-3 draft head")
    usual_keys(h, s)
    h.copy(_VOCABULARY)
    h.put("rope.dimension_count", "u32", s.head)
    if s.get("rope.rope_type") == "llama3":
        h.generate("rope_freqs", llama3_divisors(s))


def _llama4(h: Header, s: Settings) -> None:
    _llama(h, s)
    h.copy(
        ("feed_forward_length", "u32", "intermediate_size_mlp"),
        ("expert_feed_forward_length", "u32", "intermediate_size"),
        ("interleave_moe_layer_step", "u32", "interleave_moe_layer_step"),
    )
    chunks = s.get("attention_chunk_size") is not None and any(s.get("no_rope_layers") or [True])
    if set(s.get("layer_types") or [None if chunks else FULL]) == {FULL}:
        h.put("attention.sliding_window", "u32", 0)


def _mistral3(h: Header, s: Settings) -> None:
    _llama(h, s)
    if s.model_type == "ministral3":
        if s.get("rope.rope_type") != "yarn":
            raise Unconvertible(s.last, "it takes this family only with YaRN")
        h.put("rope.scaling.yarn_log_multiplier", "f32", s.need("rope.mscale_all_dim"))
        h.put("attention.temperature_scale", "f32", s.need("rope.llama_4_scaling_beta"))


def _granite(h: Header, s: Settings) -> None:
    s.values.pop("head_dim", None)
    if s.get("rope.rope_type") == "llama3":
        raise Unconvertible(s.last, "it has no place for Llama 3's rope factors in this family")
    _llama(h, s)
    scales = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
    scales |= {f"{each}_scale": f"{each}_multiplier" for each in ("embedding", "residual")}
    h.copy(*((key, "f32", name) for key, name in scales.items() if s.get(name)))


def _qwen_moe(h: Header, s: Settings) -> None:
    usual_keys(h, s)
    h.copy(_EXPERT_WIDTH, ("expert_shared_feed_forward_length", "u32", "shared_expert_intermediate_size"))


def _qwen3_next(h: Header, s: Settings) -> None:
    _qwen_moe(h, s)
    h.copy(
        ("ssm.conv_kernel", "u32", "linear_conv_kernel_dim"),
        ("ssm.state_size", "u32", "linear_key_head_dim"),
        ("ssm.group_count", "u32", "linear_num_key_heads"),
        ("ssm.time_step_rank", "u32", "linear_num_value_heads"),
        ("full_attention_interval", "u32", "full_attention_interval"),
        needed=True,
    )
    h.put("ssm.inner_size", "u32", s.need("linear_num_value_heads") * s.need("linear_value_head_dim"))
    kinds = s.layer_kinds(s.need("full_attention_interval"), LINEAR)
    h.put("attention.recurrent_layers", "bool", [kind in (LINEAR, "mamba") for kind in kinds])
    h.put("rope.dimension_count", "u32", int(s.head * _share(s, 0.25)))


def _qwen3_5(h: Header, s: Settings) -> None:
    s.rope.setdefault("mrope_section", [11, 11, 10])
    _qwen3_next(h, s)


def _gemma(h: Header, s: Settings) -> None:
    h.copy(*SIZES, KV_HEADS, RMS_EPS, *HEAD, needed=True)


def _gemma2(h: Header, s: Settings) -> None:
    _gemma(h, s)
    h.copy(_WINDOW, *((key, "f32", key) for key in ("attn_logit_softcapping", "final_logit_softcapping")), needed=True)


def _gemma3(h: Header, s: Settings) -> None:
    usual_keys(h, s)
    if s.get("attn_logit_softcapping") is not None:
        raise Unconvertible(s.last, "it takes no cap on the scores in this family")
    if cap := s.get("final_logit_softcapping"):
        h.put("final_logit_softcapping", "f32", cap)
    if s.get("sliding_window_pattern") != 1:
        h.copy(_WINDOW, needed=True)


def _gemma4(h: Header, s: Settings) -> None:
    _gemma3(h, s)
    kinds = [*s.layer_kinds(6)[:-1], FULL]
    full = {"head_dim": s.get("global_head_dim")}
    if "per_layer_config" in s.given:
        own = (each for layer, each in (s.get("per_layer_config") or {}).items() if kinds[int(layer)] == FULL)
        full = {key: value for each in reversed(list(own)) for key, value in each.items()}
    elif s.get("attention_k_eq_v"):
        full["num_key_value_heads"] = s.get("num_global_key_value_heads")
    # transformers keeps for a layer only what differs from the model's value.
    if (size := full.get("head_dim")) in (None, s.head):
        raise Unconvertible(
            s.path("global_head_dim"), "it needs a head size of their own in the layers without a window"
        )
    for end, width in (("", size), ("_swa", s.head)):
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            h.put(key + end, "u32", width)
    h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])
    h.put("attention.shared_kv_layers", "u32", shared := s.need("num_kv_shared_layers"))
    h.put("embedding_length_per_layer_input", "u32", s.get("hidden_size_per_layer_input") or 0)
    h.copy(("expert_feed_forward_length", "u32", "expert_intermediate_size moe_intermediate_size"))
    if s.get("use_double_wide_mlp"):
        width = s.need("intermediate_size")
        h.put("feed_forward_length", "u32", [width] * (s.depth - shared) + [2 * width] * shared)
    if (heads := full.get("num_key_value_heads")) is not None:
        usual = s.need("num_key_value_heads")
        h.put("attention.head_count_kv", "u32", [usual if kind == SLIDING else heads for kind in kinds])
    if s.get("rope.rope_type") != "proportional":
        raise Unconvertible(s.last, "it takes only proportional rope in the layers without a window")
    turning = int(size * s.need("rope.partial_rotary_factor") / 2)
    h.generate("rope_freqs", [1.0 if pair < turning else 1e30 for pair in range(min(size // 2, 1 << 16))])


def _phi3(h: Header, s: Settings) -> None:
    h.copy(*SIZES, KV_HEADS, RMS_EPS, THETA, needed=True)
    h.put("rope.scaling.original_context_length", "u32", original := s.need(f"rope.{ORIGINAL}"))
    h.put("rope.dimension_count", "u32", int(s.need("hidden_size") * _share(s, 1)) // s.need("num_attention_heads"))
    h.put("attention.sliding_window", "u32", s.get("sliding_window") or 0)
    if s.get("rope.long_factor"):
        if s.get("rope.rope_type") != "longrope":
            raise Unconvertible(s.last, "it takes long_factor only with LongRoPE")
        stretch = max(s.need("max_position_embeddings") / original, 1)
        h.put("rope.scaling.attn_factor", "f32", math.sqrt(1 + math.log(stretch) / math.log(original)))
        for length in ("long", "short"):
            h.generate(f"rope_factors_{length}", list(s.need(f"rope.{length}_factor")))


def _olmo2(h: Header, s: Settings) -> None:
    usual_keys(h, s)
    if "sliding_window" in s.values:
        h.copy(_WINDOW, needed=True)
        h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in s.layer_kinds(4)])


def _cohere2(h: Header, s: Settings) -> None:
    usual_keys(h, s)
    h.copy(("logit_scale", "f32", "logit_scale"), _WINDOW, _VOCABULARY, needed=True)
    h.put("rope.dimension_count", "u32", int(s.even_head * s.need("rotary_pct")))
    h.put("rope.scaling.type", "str", "none")


def _gpt2(h: Header, s: Settings) -> None:
    h.copy(("context_length", "u32", "n_ctx"), SIZES[1], SIZES[3], LAYER_EPS, needed=True)
    h.put("feed_forward_length", "u32", 4 * s.need("n_embd"))


def _gpt_neox(h: Header, s: Settings) -> None:
    h.copy(*SIZES, LAYER_EPS, ("use_parallel_residual", "bool", "use_parallel_residual"), needed=True)
    h.put("rope.dimension_count", "u32", int(s.even_head * s.need("rotary_pct")))


def _glm4(h: Header, s: Settings) -> None:
    usual_keys(h, s)
    h.put("rope.dimension_count", "u32", int(s.head * _share(s, 0.5)))


def _glm4_moe(h: Header, s: Settings) -> None:
    _glm4(h, s)
    h.copy(*_ROUTED, ("leading_dense_block_count", "u32", "first_k_dense_replace"))
    h.copy(("expert_weights_norm", "bool", "norm_topk_prob"))
    h.put("expert_gating_func", "u32", 2)


def _deepseek(h: Header, s: Settings) -> None:
    s.values["num_key_value_heads"] = 1
    usual_keys(h, s)
    rank, turned = s.need("kv_lora_rank"), s.need("qk_rope_head_dim")
    lengths = {"kv_lora_rank": rank, "key_length": rank + turned, "value_length": rank}
    lengths |= {"key_length_mla": s.need("qk_nope_head_dim") + turned, "value_length_mla": s.need("v_head_dim")}
    for key, length in lengths.items():
        h.put(f"attention.{key}", "u32", length)
    h.put("rope.dimension_count", "u32", turned)
    h.put("expert_shared_count", "u32", 0)
    h.put("expert_feed_forward_length", "u32", s.need("moe_intermediate_size", "intermediate_size"))
    h.copy(*_ROUTED, _VOCABULARY, ("attention.q_lora_rank", "u32", "q_lora_rank"))
    unless_given = s.depth if s.get("n_routed_experts") is None else 0
    dense = s.get("first_k_dense_replace")
    h.put("leading_dense_block_count", "u32", unless_given if dense is None else dense)
    if s.get("norm_topk_prob"):
        h.put("expert_weights_norm", "bool", True)
    if (weight := s.get("rope.mscale_all_dim")) is not None:
        h.put("rope.scaling.yarn_log_multiplier", "f32", 0.1 * weight)


def _gpt_oss(h: Header, s: Settings) -> None:
    usual_keys(h, s)
    h.copy(_WINDOW, ("expert_feed_forward_length", "u32", "intermediate_size"), needed=True)


def _lfm2(h: Header, s: Settings) -> None:
    usual_keys(h, s)
    h.copy(_VOCABULARY, ("shortconv.l_cache", "u32", "conv_L_cache"), needed=True)
    heads, listed = s.need("num_key_value_heads"), s.get("full_attn_idxs")
    kinds = s.get("layer_types") or [FULL if listed is None or n in listed else "conv" for n in range(s.depth)]
    h.put("attention.head_count_kv", "u32", [0 if kind == "conv" else heads for kind in kinds])
    width = s.need("intermediate_size")
    if s.get("block_auto_adjust_ff_dim"):
        multiplier, step = s.get("block_ffn_dim_multiplier"), s.need("block_multiple_of")
        width = -(-int((1 if multiplier is None else multiplier) * int(2 * width / 3)) // step) * step
    h.put("feed_forward_length", "u32", width)


def _mamba2(h: Header, s: Settings) -> None:
    s.values = dict(s.given)  # for this family the converter reads the file itself, and has its own defaults
    h.put("block_count", "u32", s.depth)
    h.put("embedding_length", "u32", width := s.need("hidden_size"))
    inner = (s.get("expand") or 2) * width
    if s.get("intermediate_size") not in (None, 0, inner) or inner % (size := s.get("head_dim") or 64):
        raise Unconvertible(s.last, f"it needs an inner width of {inner}, in whole heads")
    fixed = {"context_length": 1 << 20, "feed_forward_length": 0, "attention.head_count": 0}
    for key, value in (fixed | {"ssm.inner_size": inner, "ssm.time_step_rank": inner // size}).items():
        h.put(key, "u32", value)
    h.put("ssm.conv_kernel", "u32", s.get("conv_kernel") or 4)
    h.put("ssm.state_size", "u32", s.get("state_size") or 128)
    h.put("ssm.group_count", "u32", s.get("n_groups") or 1)
    h.put(RMS_EPS[0], "f32", s.get("layer_norm_epsilon", "rms_norm_eps") or 1e-5)


class Recipe(NamedTuple):
    """One family's conversion. `reshape` changes the tensors of a layer, or those outside the layers."""

    architecture: str
    keys: Callable[[Header, Settings], None] = usual_keys
    reshape: tuple[tensors.Reshape, ...] = ()


def _classes(causal: str, wrappers: str = "") -> tuple[str, ...]:
    return (
        *(f"{name}ForCausalLM" for name in causal.split()),
        *(f"{name}ForConditionalGeneration" for name in wrappers.split()),
    )


_QWEN_EXPERTS = (tensors.split_banks, tensors.stack_experts)
_DEEPSEEK = (tensors.stack_experts, tensors.split_latent, tensors.drop_tied_head)
_BY_CLASSES = {
    (*_classes("Llama LLaMA Mistral Mixtral IQuestCoder"), "LlamaModel"): Recipe("llama", _llama, (tensors.mixtral,)),
    _classes("InternLM3"): Recipe("llama", _llama),
    _classes("Llama4", "Llama4"): Recipe("llama4", _llama4, (tensors.flip_banks, tensors.split_banks)),
    _classes("SmolLM3"): Recipe("smollm3", _llama),
    _classes("Ministral3", "Mistral3"): Recipe("mistral3", _mistral3),
    _classes("Granite"): Recipe("granite", _granite),
    (*_classes("Qwen2"), "Qwen2Model"): Recipe("qwen2"),
    (*_classes("Qwen3"), "Qwen3Model"): Recipe("qwen3"),
    _classes("Qwen2Moe"): Recipe("qwen2moe", _qwen_moe, _QWEN_EXPERTS),
    _classes("Qwen3Moe"): Recipe("qwen3moe", _qwen_moe, _QWEN_EXPERTS),
    _classes("Qwen3Next"): Recipe("qwen3next", _qwen3_next, (*_QWEN_EXPERTS, tensors.split_delta_inputs)),
    (*_classes("Qwen3_5", "Qwen3_5"), "Qwen3_5TextModel"): Recipe("qwen35", _qwen3_5, (tensors.merge_delta_inputs,)),
    _classes("Qwen3_5Moe", "Qwen3_5Moe"): Recipe("qwen35moe", _qwen3_5, _QWEN_EXPERTS),
    _classes("Gemma"): Recipe("gemma", _gemma, (tensors.drop_head,)),
    _classes("Gemma2"): Recipe("gemma2", _gemma2, (tensors.drop_head,)),
    _classes("Gemma3", "Gemma3"): Recipe("gemma3", _gemma3),
    _classes("Gemma4", "Gemma4 Gemma4Unified"): Recipe("gemma4", _gemma4),
    _classes("Phi3"): Recipe("phi3", _phi3),
    _classes("Olmo2 Olmo3"): Recipe("olmo2", _olmo2),
    _classes("Cohere2"): Recipe("cohere2", _cohere2),
    _classes("Starcoder2"): Recipe("starcoder2"),
    ("GPT2LMHeadModel",): Recipe("gpt2", _gpt2, (tensors.flip_matrices,)),
    _classes("GPTNeoX"): Recipe("gptneox", _gpt_neox),
    _classes("Glm4"): Recipe("glm4", _glm4),
    _classes("Glm4Moe"): Recipe("glm4moe", _glm4_moe, (tensors.stack_experts,)),
    _classes("DeepseekV2 DeepseekV3 Youtu Glm4MoeLite"): Recipe("deepseek2", _deepseek, _DEEPSEEK),
    _classes("GptOss"): Recipe("gpt-oss", _gpt_oss, (tensors.flip_banks, tensors.split_banks)),
    _classes("Lfm2 LFM2"): Recipe("lfm2", _lfm2),
    _classes("Mamba2"): Recipe("mamba2", _mamba2, (tensors.mamba2,)),
}
RECIPES = {name: recipe for names, recipe in _BY_CLASSES.items() for name in names}
