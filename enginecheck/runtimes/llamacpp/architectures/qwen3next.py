"""How `qwen3next` is converted and loaded."""

from enginecheck.families.blocks.layers import LINEAR
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import qwen2moe
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    qwen2moe.keys(h, c)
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
    h.put("rope.dimension_count", "u32", int(c.head * c.rotary_factor(0.25)))


def assertions(keys: Numbers) -> Assertions:
    """One layer at least is recurrent."""
    name, why = "attention.recurrent_layers", f"{keys.architecture} must have a recurrent layer"
    recurs = keys.listed(name)
    yield name, bool(recurs) and not any(recurs[: keys.depth]), why
    yield "full_attention_interval", not recurs and keys.get("full_attention_interval") == 1, why


CONVERTERS = for_classes(Converter("qwen3next", keys, (*qwen2moe.EXPERTS, tensors.split_delta_inputs)), "Qwen3Next")
LOADING = Loading(assertions=assertions)
