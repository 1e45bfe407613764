"""How `flint` is converted and loaded."""

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp.architectures import qwen2moe
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converted_layers import only_published, published_names, put_windows
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, Assertions, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. The scoring and the layers without rope come from the publisher's keys."""
    qwen2moe.keys(h, c)
    dense = [0, 1] if c.get("mlp_only_layers") is None else c.need("mlp_only_layers")
    if dense != list(range(len(dense))):
        raise Unconvertible(c.last, "the dense layers must come first")
    h.put("leading_dense_block_count", "u32", len(dense))
    h.put("expert_shared_count", "u32", c.need("shared_expert_intermediate_size") // c.need("moe_intermediate_size"))
    h.put("expert_weights_norm", "bool", c.need("norm_topk_prob"))
    h.put("expert_weights_scale", "f32", 1.0)
    usual = [FULL if n < 2 or n % 4 == 1 or n == c.depth - 1 else SLIDING for n in range(c.depth)]
    put_windows(h, c.get("layer_types") or usual)
    unrotated = c.need("no_rope_layer_indices")
    h.put("attention.rope_pattern", "bool", [layer not in unrotated for layer in range(c.depth)])
    h.origins.setdefault("flint.expert_gating_func", c.path("score_function"))


def shared_expert(layer: tensors.LayerTensors) -> None:
    """The one shared expert takes the usual role."""
    for role in [role for role in layer.shapes if role.startswith("mlp.shared_expert.")]:
        layer.shapes[role.replace("shared_expert", "shared_experts")] = layer.shapes.pop(role)


def assertions(keys: Numbers) -> Assertions:
    """llama.cpp aborts on positions that no layer uses."""
    yield "attention.rope_pattern", not any(keys.listed("attention.rope_pattern")), "some layer must have rope"


STEPS = (only_published("self_attn.sinks"), published_names, shared_expert, *qwen2moe.EXPERTS)
CONVERTERS = for_classes(Converter("flint", keys, STEPS), "Flint")
LOADING = Loading(window_cache=ALWAYS, assertions=assertions)
