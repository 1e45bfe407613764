"""What the converter writes for each family, which it chooses by the class in `architectures`."""

import math
from collections.abc import Callable
from typing import NamedTuple

from enginecheck.families.blocks.layers import FULL, LINEAR, SLIDING
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import (
    HEAD,
    KV_HEADS,
    LAYER_EPS,
    RMS_EPS,
    SIZES,
    THETA,
    Header,
    KeyMapping,
    default_keys,
    llama3_divisors,
)
from enginecheck.runtimes.llamacpp.converter_config import ORIGINAL, ConverterConfig, Unconvertible

_WINDOW: KeyMapping = ("attention.sliding_window", "u32", "sliding_window")
_VOCABULARY: KeyMapping = ("vocab_size", "u32", "vocab_size")
_EXPERT_WIDTH: KeyMapping = ("expert_feed_forward_length", "u32", "moe_intermediate_size")
_ROUTED: tuple[KeyMapping, ...] = (
    ("expert_count", "u32", "n_routed_experts"),
    ("expert_shared_count", "u32", "n_shared_experts"),
    ("expert_weights_scale", "f32", "routed_scaling_factor"),
    _EXPERT_WIDTH,
)


def _rotary_factor(c: ConverterConfig, default: float) -> float:
    factor = c.get("rope.partial_rotary_factor")
    return default if factor is None else float(factor)


def _llama(h: Header, c: ConverterConfig) -> None:
    if "draft_vocab_size" in c.values and c.depth == 1:
        raise Unconvertible(
            c.path("draft_vocab_size"), "it treats a model of one layer with draft_vocab_size as EAGLE-3"
        )
    default_keys(h, c)
    h.copy(_VOCABULARY)
    h.put("rope.dimension_count", "u32", c.head)
    if c.get("rope.rope_type") == "llama3":
        h.generate("rope_freqs", llama3_divisors(c))


def _llama4(h: Header, c: ConverterConfig) -> None:
    _llama(h, c)
    h.copy(
        ("feed_forward_length", "u32", "intermediate_size_mlp"),
        ("expert_feed_forward_length", "u32", "intermediate_size"),
        ("interleave_moe_layer_step", "u32", "interleave_moe_layer_step"),
    )
    chunks = c.get("attention_chunk_size") is not None and any(c.get("no_rope_layers") or [True])
    if set(c.get("layer_types") or [None if chunks else FULL]) == {FULL}:
        h.put("attention.sliding_window", "u32", 0)


def _mistral3(h: Header, c: ConverterConfig) -> None:
    _llama(h, c)
    if c.model_type == "ministral3":
        if c.get("rope.rope_type") != "yarn":
            raise Unconvertible(c.last, "it converts this family only with YaRN")
        h.put("rope.scaling.yarn_log_multiplier", "f32", c.need("rope.mscale_all_dim"))
        h.put("attention.temperature_scale", "f32", c.need("rope.llama_4_scaling_beta"))


def _granite(h: Header, c: ConverterConfig) -> None:
    c.values.pop("head_dim", None)
    if c.get("rope.rope_type") == "llama3":
        raise Unconvertible(c.last, "it cannot store Llama 3's rope factors in this family")
    _llama(h, c)
    scales = {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
    scales |= {f"{each}_scale": f"{each}_multiplier" for each in ("embedding", "residual")}
    h.copy(*((key, "f32", name) for key, name in scales.items() if c.get(name)))


def _qwen_moe(h: Header, c: ConverterConfig) -> None:
    default_keys(h, c)
    h.copy(_EXPERT_WIDTH, ("expert_shared_feed_forward_length", "u32", "shared_expert_intermediate_size"))


def _qwen3_next(h: Header, c: ConverterConfig) -> None:
    _qwen_moe(h, c)
    h.copy(
        ("ssm.conv_kernel", "u32", "linear_conv_kernel_dim"),
        ("ssm.state_size", "u32", "linear_key_head_dim"),
        ("ssm.group_count", "u32", "linear_num_key_heads"),
        ("ssm.time_step_rank", "u32", "linear_num_value_heads"),
        ("full_attention_interval", "u32", "full_attention_interval"),
        needed=True,
    )
    h.put("ssm.inner_size", "u32", c.need("linear_num_value_heads") * c.need("linear_value_head_dim"))
    kinds = c.layer_kinds(c.need("full_attention_interval"), LINEAR)
    h.put("attention.recurrent_layers", "bool", [kind in (LINEAR, "mamba") for kind in kinds])
    h.put("rope.dimension_count", "u32", int(c.head * _rotary_factor(c, 0.25)))


def _qwen3_5(h: Header, c: ConverterConfig) -> None:
    c.rope.setdefault("mrope_section", [11, 11, 10])
    _qwen3_next(h, c)


def _gemma(h: Header, c: ConverterConfig) -> None:
    h.copy(*SIZES, KV_HEADS, RMS_EPS, *HEAD, needed=True)


def _gemma2(h: Header, c: ConverterConfig) -> None:
    _gemma(h, c)
    h.copy(_WINDOW, *((key, "f32", key) for key in ("attn_logit_softcapping", "final_logit_softcapping")), needed=True)


def _gemma3(h: Header, c: ConverterConfig) -> None:
    default_keys(h, c)
    if c.get("attn_logit_softcapping") is not None:
        raise Unconvertible(c.last, "it does not support soft-capped attention scores in this family")
    if cap := c.get("final_logit_softcapping"):
        h.put("final_logit_softcapping", "f32", cap)
    if c.get("sliding_window_pattern") != 1:
        h.copy(_WINDOW, needed=True)


def _gemma4(h: Header, c: ConverterConfig) -> None:
    _gemma3(h, c)
    kinds = [*c.layer_kinds(6)[:-1], FULL]
    full = {"head_dim": c.get("global_head_dim")}
    if "per_layer_config" in c.given:
        own = (each for layer, each in (c.get("per_layer_config") or {}).items() if kinds[int(layer)] == FULL)
        full = {key: value for each in reversed(list(own)) for key, value in each.items()}
    elif c.get("attention_k_eq_v"):
        full["num_key_value_heads"] = c.get("num_global_key_value_heads")
    # transformers keeps for a layer only what differs from the model's value.
    if (size := full.get("head_dim")) in (None, c.head):
        raise Unconvertible(
            c.path("global_head_dim"), "the full-attention layers must have a head size other than head_dim"
        )
    for end, width in (("", size), ("_swa", c.head)):
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            h.put(key + end, "u32", width)
    h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in kinds])
    h.put("attention.shared_kv_layers", "u32", shared := c.need("num_kv_shared_layers"))
    h.put("embedding_length_per_layer_input", "u32", c.get("hidden_size_per_layer_input") or 0)
    h.copy(("expert_feed_forward_length", "u32", "expert_intermediate_size moe_intermediate_size"))
    if c.get("use_double_wide_mlp"):
        width = c.need("intermediate_size")
        h.put("feed_forward_length", "u32", [width] * (c.depth - shared) + [2 * width] * shared)
    if (heads := full.get("num_key_value_heads")) is not None:
        usual = c.need("num_key_value_heads")
        h.put("attention.head_count_kv", "u32", [usual if kind == SLIDING else heads for kind in kinds])
    if c.get("rope.rope_type") != "proportional":
        raise Unconvertible(c.last, "the full-attention layers must have proportional rope")
    rotated = int(size * c.need("rope.partial_rotary_factor") / 2)
    h.generate("rope_freqs", [1.0 if pair < rotated else 1e30 for pair in range(min(size // 2, 1 << 16))])


def _phi3(h: Header, c: ConverterConfig) -> None:
    h.copy(*SIZES, KV_HEADS, RMS_EPS, THETA, needed=True)
    h.put("rope.scaling.original_context_length", "u32", original := c.need(f"rope.{ORIGINAL}"))
    h.put(
        "rope.dimension_count",
        "u32",
        int(c.need("hidden_size") * _rotary_factor(c, 1)) // c.need("num_attention_heads"),
    )
    h.put("attention.sliding_window", "u32", c.get("sliding_window") or 0)
    if c.get("rope.long_factor"):
        if c.get("rope.rope_type") != "longrope":
            raise Unconvertible(c.last, "it accepts long_factor only with LongRoPE")
        stretch = max(c.need("max_position_embeddings") / original, 1)
        h.put("rope.scaling.attn_factor", "f32", math.sqrt(1 + math.log(stretch) / math.log(original)))
        for length in ("long", "short"):
            h.generate(f"rope_factors_{length}", list(c.need(f"rope.{length}_factor")))


def _olmo2(h: Header, c: ConverterConfig) -> None:
    default_keys(h, c)
    if "sliding_window" in c.values:
        h.copy(_WINDOW, needed=True)
        h.put("attention.sliding_window_pattern", "bool", [kind == SLIDING for kind in c.layer_kinds(4)])


def _cohere2(h: Header, c: ConverterConfig) -> None:
    default_keys(h, c)
    h.copy(("logit_scale", "f32", "logit_scale"), _WINDOW, _VOCABULARY, needed=True)
    h.put("rope.dimension_count", "u32", int(c.default_head * c.need("rotary_pct")))
    h.put("rope.scaling.type", "str", "none")


def _gpt2(h: Header, c: ConverterConfig) -> None:
    h.copy(("context_length", "u32", "n_ctx"), SIZES[1], SIZES[3], LAYER_EPS, needed=True)
    h.put("feed_forward_length", "u32", 4 * c.need("n_embd"))


def _gpt_neox(h: Header, c: ConverterConfig) -> None:
    h.copy(*SIZES, LAYER_EPS, ("use_parallel_residual", "bool", "use_parallel_residual"), needed=True)
    h.put("rope.dimension_count", "u32", int(c.default_head * c.need("rotary_pct")))


def _glm4(h: Header, c: ConverterConfig) -> None:
    default_keys(h, c)
    h.put("rope.dimension_count", "u32", int(c.head * _rotary_factor(c, 0.5)))


def _glm4_moe(h: Header, c: ConverterConfig) -> None:
    _glm4(h, c)
    h.copy(*_ROUTED, ("leading_dense_block_count", "u32", "first_k_dense_replace"))
    h.copy(("expert_weights_norm", "bool", "norm_topk_prob"))
    h.put("expert_gating_func", "u32", 2)


def _deepseek(h: Header, c: ConverterConfig) -> None:
    c.values["num_key_value_heads"] = 1
    default_keys(h, c)
    rank, rotated = c.need("kv_lora_rank"), c.need("qk_rope_head_dim")
    lengths = {"kv_lora_rank": rank, "key_length": rank + rotated, "value_length": rank}
    lengths |= {"key_length_mla": c.need("qk_nope_head_dim") + rotated, "value_length_mla": c.need("v_head_dim")}
    for key, length in lengths.items():
        h.put(f"attention.{key}", "u32", length)
    h.put("rope.dimension_count", "u32", rotated)
    h.put("expert_shared_count", "u32", 0)
    h.put("expert_feed_forward_length", "u32", c.need("moe_intermediate_size", "intermediate_size"))
    h.copy(*_ROUTED, _VOCABULARY, ("attention.q_lora_rank", "u32", "q_lora_rank"))
    default = c.depth if c.get("n_routed_experts") is None else 0
    dense = c.get("first_k_dense_replace")
    h.put("leading_dense_block_count", "u32", default if dense is None else dense)
    if c.get("norm_topk_prob"):
        h.put("expert_weights_norm", "bool", True)
    if (weight := c.get("rope.mscale_all_dim")) is not None:
        h.put("rope.scaling.yarn_log_multiplier", "f32", 0.1 * weight)


def _gpt_oss(h: Header, c: ConverterConfig) -> None:
    default_keys(h, c)
    h.copy(_WINDOW, ("expert_feed_forward_length", "u32", "intermediate_size"), needed=True)


def _lfm2(h: Header, c: ConverterConfig) -> None:
    default_keys(h, c)
    h.copy(_VOCABULARY, ("shortconv.l_cache", "u32", "conv_L_cache"), needed=True)
    heads, listed = c.need("num_key_value_heads"), c.get("full_attn_idxs")
    kinds = c.get("layer_types") or [FULL if listed is None or n in listed else "conv" for n in range(c.depth)]
    h.put("attention.head_count_kv", "u32", [0 if kind == "conv" else heads for kind in kinds])
    width = c.need("intermediate_size")
    if c.get("block_auto_adjust_ff_dim"):
        multiplier, step = c.get("block_ffn_dim_multiplier"), c.need("block_multiple_of")
        width = -(-int((1 if multiplier is None else multiplier) * int(2 * width / 3)) // step) * step
    h.put("feed_forward_length", "u32", width)


def _mamba2(h: Header, c: ConverterConfig) -> None:
    c.values = dict(c.given)  # for this family the converter reads the file itself, and has its own defaults
    h.put("block_count", "u32", c.depth)
    h.put("embedding_length", "u32", width := c.need("hidden_size"))
    inner = (c.get("expand") or 2) * width
    if c.get("intermediate_size") not in (None, 0, inner) or inner % (size := c.get("head_dim") or 64):
        raise Unconvertible(c.last, f"the inner size must be {inner}, and a multiple of head_dim")
    fixed = {"context_length": 1 << 20, "feed_forward_length": 0, "attention.head_count": 0}
    for key, value in (fixed | {"ssm.inner_size": inner, "ssm.time_step_rank": inner // size}).items():
        h.put(key, "u32", value)
    h.put("ssm.conv_kernel", "u32", c.get("conv_kernel") or 4)
    h.put("ssm.state_size", "u32", c.get("state_size") or 128)
    h.put("ssm.group_count", "u32", c.get("n_groups") or 1)
    h.put(RMS_EPS[0], "f32", c.get("layer_norm_epsilon", "rms_norm_eps") or 1e-5)


class Converter(NamedTuple):
    """One family's conversion. `reshape` changes the tensors of a layer, or those outside the layers."""

    architecture: str
    keys: Callable[[Header, ConverterConfig], None] = default_keys
    reshape: tuple[tensors.Reshape, ...] = ()


def _classes(causal: str, wrappers: str = "") -> tuple[str, ...]:
    return (
        *(f"{name}ForCausalLM" for name in causal.split()),
        *(f"{name}ForConditionalGeneration" for name in wrappers.split()),
    )


_QWEN_EXPERTS = (tensors.split_banks, tensors.stack_experts)
_DEEPSEEK = (tensors.stack_experts, tensors.split_latent, tensors.drop_tied_head)
_BY_CLASSES = {
    (*_classes("Llama LLaMA Mistral Mixtral IQuestCoder"), "LlamaModel"): Converter(
        "llama", _llama, (tensors.mixtral,)
    ),
    _classes("InternLM3"): Converter("llama", _llama),
    _classes("Llama4", "Llama4"): Converter("llama4", _llama4, (tensors.flip_banks, tensors.split_banks)),
    _classes("SmolLM3"): Converter("smollm3", _llama),
    _classes("Ministral3", "Mistral3"): Converter("mistral3", _mistral3),
    _classes("Granite"): Converter("granite", _granite),
    (*_classes("Qwen2"), "Qwen2Model"): Converter("qwen2"),
    (*_classes("Qwen3"), "Qwen3Model"): Converter("qwen3"),
    _classes("Qwen2Moe"): Converter("qwen2moe", _qwen_moe, _QWEN_EXPERTS),
    _classes("Qwen3Moe"): Converter("qwen3moe", _qwen_moe, _QWEN_EXPERTS),
    _classes("Qwen3Next"): Converter("qwen3next", _qwen3_next, (*_QWEN_EXPERTS, tensors.split_delta_inputs)),
    (*_classes("Qwen3_5", "Qwen3_5"), "Qwen3_5TextModel"): Converter("qwen35", _qwen3_5, (tensors.merge_delta_inputs,)),
    _classes("Qwen3_5Moe", "Qwen3_5Moe"): Converter("qwen35moe", _qwen3_5, _QWEN_EXPERTS),
    _classes("Gemma"): Converter("gemma", _gemma, (tensors.drop_head,)),
    _classes("Gemma2"): Converter("gemma2", _gemma2, (tensors.drop_head,)),
    _classes("Gemma3", "Gemma3"): Converter("gemma3", _gemma3),
    _classes("Gemma4", "Gemma4 Gemma4Unified"): Converter("gemma4", _gemma4),
    _classes("Phi3"): Converter("phi3", _phi3),
    _classes("Olmo2 Olmo3"): Converter("olmo2", _olmo2),
    _classes("Cohere2"): Converter("cohere2", _cohere2),
    _classes("Starcoder2"): Converter("starcoder2"),
    ("GPT2LMHeadModel",): Converter("gpt2", _gpt2, (tensors.flip_matrices,)),
    _classes("GPTNeoX"): Converter("gptneox", _gpt_neox),
    _classes("Glm4"): Converter("glm4", _glm4),
    _classes("Glm4Moe"): Converter("glm4moe", _glm4_moe, (tensors.stack_experts,)),
    _classes("DeepseekV2 DeepseekV3 Youtu Glm4MoeLite"): Converter("deepseek2", _deepseek, _DEEPSEEK),
    _classes("GptOss"): Converter("gpt-oss", _gpt_oss, (tensors.flip_banks, tensors.split_banks)),
    _classes("Lfm2 LFM2"): Converter("lfm2", _lfm2),
    _classes("Mamba2"): Converter("mamba2", _mamba2, (tensors.mamba2,)),
}
CONVERTERS = {name: converter for names, converter in _BY_CLASSES.items() for name in names}
