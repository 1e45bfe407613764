"""How `mamba2` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import RMS_EPS, Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Loading


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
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


CONVERTERS = for_classes(Converter("mamba2", keys, (tensors.mamba2,), vocabulary="either"), "Mamba2")
LOADING = Loading(ignored=("rope.dimension_count", "attention.key_length", "attention.value_length"))
