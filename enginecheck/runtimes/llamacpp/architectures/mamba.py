"""How `mamba` is converted and loaded."""

from enginecheck.runtimes.llamacpp.architectures import mamba2
from enginecheck.runtimes.llamacpp.converted_header import RMS_EPS, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    c.values = dict(c.given)  # for this family the converter reads the file itself, and has its own defaults
    h.put("block_count", "u32", c.depth)
    h.put("embedding_length", "u32", width := c.need("hidden_size", "d_model"))
    if c.get("intermediate_size", "d_inner") not in (None, 0, 2 * width):
        raise Unconvertible(c.last, f"the inner size must be twice the width, {2 * width}")
    fixed = {"context_length": 1 << 20, "feed_forward_length": 0, "attention.head_count": 0}
    for key, value in (fixed | {"ssm.inner_size": 2 * width}).items():
        h.put(key, "u32", value)
    h.put("ssm.conv_kernel", "u32", c.get("conv_kernel", "d_conv") or 4)
    h.put("ssm.state_size", "u32", c.get("state_size", "d_state") or 16)
    h.put("ssm.time_step_rank", "u32", c.get("time_step_rank", "dt_rank") or -(-width // 16))
    h.put(RMS_EPS[0], "f32", c.get("layer_norm_epsilon", "rms_norm_eps") or 1e-5)
    h.put("ssm.dt_b_c_rms", "bool", c.get("model_type") == "falcon_mamba")


CONVERTERS = for_classes(Converter("mamba", keys, padding=8), "Mamba FalconMamba", others="MambaLMHeadModel")
LOADING = mamba2.LOADING
