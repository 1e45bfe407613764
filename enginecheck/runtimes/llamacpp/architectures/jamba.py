"""How `jamba` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import RMS_EPS, SIZES, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import HEADS_KEY, KV_HEADS_KEY, Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    h.put("block_count", "u32", c.depth)
    counts = (("expert_count", "u32", "num_experts"), ("expert_used_count", "u32", "num_experts_per_tok"))
    h.copy(*SIZES, *counts, needed=True)
    width, heads, rank = c.need("hidden_size"), c.need("num_key_value_heads"), c.get("mamba_dt_rank")
    h.put("ssm.time_step_rank", "u32", -(-width // 16) if rank == "auto" else rank)
    h.put("ssm.conv_kernel", "u32", c.get("mamba_d_conv") or 4)
    h.put("ssm.inner_size", "u32", c.need("mamba_expand") * width)
    h.put("ssm.state_size", "u32", c.get("mamba_d_state") or 16)
    h.put(RMS_EPS[0], "f32", c.get("layer_norm_epsilon", "rms_norm_eps") or 1e-6)
    period, offset = c.need("attn_layer_period"), c.need("attn_layer_offset")
    h.put(KV_HEADS_KEY, "u32", [heads * (layer % period == offset) for layer in range(max(c.depth, offset))])


def assertions(keys: Numbers) -> Assertions:
    """One layer at least is recurrent, and ggml cannot multiply heads of one value."""
    yield KV_HEADS_KEY, all(keys.by_layer(KV_HEADS_KEY)), f"{keys.architecture} must have a Mamba layer"
    yield HEADS_KEY, keys.size("embedding_length") in keys.by_layer(HEADS_KEY), "a head must be at least 2 wide"


CONVERTERS = for_classes(Converter("jamba", keys, (tensors.stack_experts,), vocabulary="byte-fallback"), "Jamba")
LOADING = Loading(square=True, uneven=(KV_HEADS_KEY,), assertions=assertions)
