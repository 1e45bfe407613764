"""How `kimi-linear` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, HEAD, VOCABULARY, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import KV_HEADS_KEY, Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    rank, rotated = c.need("kv_lora_rank"), c.need("qk_rope_head_dim")
    c.values = {"head_dim": rotated} | c.values
    del c.values["n_group"]  # transformers holds it as num_expert_group, which the converter does not know
    if "rope_theta" not in c.given:  # the config class has no rope
        del c.rope["rope_theta"]
    default_keys(h, c)
    h.copy(VOCABULARY, EXPERT_WIDTH, HEAD[1], ("attention.q_lora_rank", "u32", "q_lora_rank"))
    lengths = {"kv_lora_rank": rank, "key_length": rank + rotated}
    lengths |= {"key_length_mla": c.need("qk_nope_head_dim") + rotated, "value_length_mla": c.need("v_head_dim")}
    for key, length in lengths.items():
        h.put(f"attention.{key}", "u32", length)
    h.put("rope.dimension_count", "u32", rotated)
    h.put("expert_shared_count", "u32", c.need("n_shared_experts"))
    h.put("expert_weights_scale", "f32", c.need("routed_scaling_factor"))
    if "first_k_dense_replace" not in c.given:
        raise Unconvertible("first_k_dense_replace", "config.json has no first_k_dense_replace")
    h.put("leading_dense_block_count", "u32", c.need("first_k_dense_replace"))
    block = c.need("linear_attn_config")
    if not isinstance(block.get("full_attn_layers"), list):
        raise Unconvertible(c.last, f"{c.last} has no list full_attn_layers")
    h.put(KV_HEADS_KEY, "u32", [int(layer + 1 in block["full_attn_layers"]) for layer in range(c.depth)])
    for key, name in {"ssm.conv_kernel": "short_conv_kernel_size", "kda.head_dim": "head_dim"}.items():
        if block.get(name) is not None:
            h.put(key, "u32", block[name])


def respell(layer: tensors.LayerTensors) -> None:
    """The convolutions get four axes. Only experts under the publisher's names are stacked."""
    shapes = layer.shapes
    for role in [role for role in shapes if role.endswith(("q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight"))]:
        shapes[role] = (1, shapes[role][0], 1, shapes[role][-1])
    if "block_sparse_moe.gate_proj.weight" in shapes:
        why = "it does not know a dense FFN under block_sparse_moe"
        raise Unconvertible("block_sparse_moe.gate_proj.weight", why, "Store the dense FFNs under `mlp`.")
    tensors.mixtral(layer)


def assertions(keys: Numbers) -> Assertions:
    """One layer at least is recurrent."""
    yield KV_HEADS_KEY, all(keys.by_layer(KV_HEADS_KEY)), f"{keys.architecture} must have a recurrent layer"


CONVERTER = Converter("kimi-linear", keys, (respell, tensors.split_latent))
CONVERTERS = for_classes(CONVERTER, "KimiLinear", others="KimiLinearModel")
LOADING = Loading(uneven=(KV_HEADS_KEY,), assertions=assertions)
