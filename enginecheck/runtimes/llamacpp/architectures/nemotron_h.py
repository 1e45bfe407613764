"""How `nemotron_h` is converted and loaded. Under transformers 5, the converter always writes `nemotron_h_moe`."""

from enginecheck.families.known.nemotron_h import LETTERS
from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp import draft_layers
from enginecheck.runtimes.llamacpp.architectures import granitehybrid
from enginecheck.runtimes.llamacpp.converted_header import ROUTED, Header, Shapes
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import FFN_KEY, KV_HEADS_KEY, Assertions, DraftLayer, Loading, Numbers

# Every block is stored as `mixer`, so that only a tensor's own name gives its role.
_MODULES = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "self_attn")
_MODULES |= dict.fromkeys(("in_proj", "conv1d", "dt_bias", "A_log", "D", "norm", "out_proj"), "mixer")


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes."""
    key = "hybrid_override_pattern" if c.get("layers_block_type") is None else "layers_block_type"
    kinds = [LETTERS.get(each, each) for each in c.need(key)]
    attends = [kind in ("attention", "full_attention") for kind in kinds]
    if "mlp" in kinds or all(attends):
        why = "under transformers 5 it takes this family for Mamba with experts, and cannot convert other layers"
        raise Unconvertible(c.path(key), why)
    c.values["num_hidden_layers"], size = len(kinds), c.need("head_dim")
    c.values.setdefault("n_shared_experts", 1)
    if not c.given.keys() & {"rope_theta", "rope_parameters", "rope_scaling"}:
        c.rope.clear()
    granitehybrid.hybrid_keys(h, c, attends, c.need("mamba_num_heads") * c.need("mamba_head_dim"), rope=False)
    for name in ("key", "value"):
        h.put(f"attention.{name}_length", "u32", size)
    width = c.need("moe_intermediate_size")
    h.put(FFN_KEY, "u32", [width if kind == "moe" else 0 for kind in kinds])
    shared = ("expert_shared_feed_forward_length", "u32", "moe_shared_expert_intermediate_size")
    h.copy(*ROUTED, shared, ("expert_weights_norm", "bool", "norm_topk_prob"), needed=True)
    h.copy(("moe_latent_size", "u32", "moe_latent_size"))


def name_blocks(layer: tensors.LayerTensors) -> None:
    """Give attention's and Mamba's tensors their roles."""
    for role in [role for role in layer.shapes if role.startswith("mlp.")]:
        if module := _MODULES.get(role.split(".")[1]):
            layer.shapes[module + role.removeprefix("mlp")] = layer.shapes.pop(role)


def draft_layer(keys: Numbers, layer: int, _: int) -> DraftLayer:
    """Attention and experts in one block."""
    width, experts = keys.size("embedding_length"), keys.size("expert_count")
    latent, shared = keys.size("moe_latent_size") or width, keys.size("expert_shared_feed_forward_length")
    inner = keys.at("expert_feed_forward_length", layer)
    needed = draft_layers.attending(keys, layer) | draft_layers.gains(
        keys, "post_attention_norm", "nextn.shared_head_norm"
    )
    needed |= {"ffn_gate_inp.weight": (experts, width), "exp_probs_b.bias": (experts,)}
    needed |= {"ffn_up_exps.weight": (experts, inner, latent), "ffn_down_exps.weight": (experts, latent, inner)}
    needed |= {"ffn_up_shexp.weight": (shared, width), "ffn_down_shexp.weight": (width, shared)}
    optional: Shapes = {"ffn_latent_down.weight": (latent, width), "ffn_latent_up.weight": (width, latent)}
    return DraftLayer(needed, optional | {"attn_output.bias": (width,)}, scaled=True)


def assertions(keys: Numbers) -> Assertions:
    """Both kinds of mixer occur, and a draft layer has experts."""
    yield from granitehybrid.both_kinds(keys, (layer for layer in range(keys.depth) if not keys.at(FFN_KEY, layer)))
    unsized = keys.size("nextn_predict_layers") > 0 and not keys.at("expert_used_count", keys.depth)
    yield "nextn_predict_layers", unsized, "a draft layer must have experts"


CONVERTERS = for_classes(
    Converter("nemotron_h_moe", keys, (name_blocks, tensors.stack_experts, tensors.mamba2), padding=8), "NemotronH"
)
_UNEVEN = (FFN_KEY, KV_HEADS_KEY, "expert_feed_forward_length", "expert_used_count")
LOADING = Loading(uneven=_UNEVEN, draft_layer=draft_layer, assertions=assertions)
