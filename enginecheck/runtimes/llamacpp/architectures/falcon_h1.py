"""How `falcon-h1` is converted. The converter multiplies every factor into a weight."""

from enginecheck.families.known.falcon_h1 import PLACES
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import granitehybrid
from enginecheck.runtimes.llamacpp.converted_header import HEAD, KV_HEADS, RMS_EPS, SIZES, THETA, VOCABULARY, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    c.read_as_stored()
    h.put("block_count", "u32", c.depth)
    h.put("context_length", "u32", c.get("max_position_embeddings") or 0)
    h.copy(*SIZES[1:], KV_HEADS, *HEAD, THETA, VOCABULARY, needed=True)
    h.put(RMS_EPS[0], "f32", c.get("layer_norm_epsilon", "rms_norm_eps") or 1e-5)
    h.put("ssm.conv_kernel", "u32", c.get(*granitehybrid.prefixed("conv_kernel", "d_conv")) or 4)
    h.put("ssm.state_size", "u32", c.need("state_size", "d_state", "mamba_d_state"))
    c.values["n_groups"] = c.need("n_groups", "mamba_n_groups")
    h.put("ssm.group_count", "u32", c.values["n_groups"])
    h.put("ssm.inner_size", "u32", inner := c.need("mamba_d_ssm"))
    if inner % (size := c.need("mamba_d_head")):
        raise Unconvertible(c.last, f"mamba_d_ssm must be a multiple of {size}")
    h.put("ssm.time_step_rank", "u32", inner // size)
    granitehybrid.require_silu(c)
    _fold_factors(h, c)


def _fold_factors(h: Header, c: ConverterConfig) -> None:
    has_head = "lm_head.weight" in h.stored
    for key in ("mlp_multipliers", "ssm_multipliers"):
        h.folded[key] = [1.0] * len(c.need(key))
    for key in (f"{place}_multiplier" for place in PLACES if has_head or place != "lm_head"):
        c.need(key)
        h.folded[key] = 1.0
    head, embedding = c.given.get("lm_head_multiplier", 1.0), c.need("embedding_multiplier")
    if not has_head:  # the embedding serves as the head, with its own factor
        h.folded["lm_head_multiplier"] = head / embedding


CONVERTERS = for_classes(Converter("falcon-h1", keys, (tensors.mamba2,)), "FalconH1")
