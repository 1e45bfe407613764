"""How `mimo2` is converted and loaded."""

from enginecheck.runtimes.llamacpp import converted_tensors as tensors
from enginecheck.runtimes.llamacpp import draft_layers
from enginecheck.runtimes.llamacpp.converted_header import EXPERT_WIDTH, RMS_EPS, Header, default_keys
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, HEADS_KEY, KV_HEADS_KEY, DraftLayer, Loading, Numbers

_SHARE = "partial_rotary_factor"
_OUTSIDE = f"Write `KEY` with a block for each kind of layer, and with {_SHARE} beside those blocks."


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. It goes by those of the publisher's config, which transformers ignores."""
    share = (c.given.get("rope_parameters") or {}).get(_SHARE)
    if share is None:
        why = f"it looks for {_SHARE} in rope_parameters, and transformers has it only in the blocks inside"
        raise Unconvertible(c.path("rope_parameters"), why, _OUTSIDE)
    default_keys(h, c)
    alike = {f"swa_{key}": c.get(key) for key in ("head_dim", "num_attention_heads", "v_head_dim")}
    for key, value in (alike | {"topk_method": "noaux_tc"}).items():
        if c.need(key) != value:
            raise Unconvertible(c.last, f"{key} must be {value}")
    full, sliding, pattern = map(c.need, ("num_key_value_heads", "swa_num_key_value_heads", "hybrid_layer_pattern"))
    h.put(KV_HEADS_KEY, "u32", [sliding if each == 1 else full for each in pattern])
    h.put("attention.sliding_window_pattern", "u32", list(pattern))
    before = c.get("sliding_window_size")
    h.put("attention.sliding_window", "u32", c.need("sliding_window") if before is None else before + 1)
    h.copy(("attention.value_length", "u32", "v_head_dim"), ("expert_count", "u32", "n_routed_experts"), EXPERT_WIDTH)
    h.put("rope.dimension_count", "u32", int(c.need("head_dim") * share))
    h.put(RMS_EPS[0], "f32", c.need("layernorm_epsilon") if "layernorm_epsilon" in c.values else 1e-5)
    h.copy(("attention.value_scale", "f32", "attention_value_scale"))


def name_sinks(layer: tensors.LayerTensors) -> None:
    """It knows the sinks only under the publisher's name."""
    if "self_attn.sinks" in layer.shapes:
        raise Unconvertible("self_attn.sinks", "it knows the sinks only as attention_sink_bias", tensors.SAVE_AGAIN)
    if shape := layer.shapes.pop("self_attn.attention_sink_bias", None):
        layer.shapes["self_attn.sinks"] = shape


def draft_layer(keys: Numbers, layer: int, rows: int) -> DraftLayer:
    """Attention, and a dense FFN."""
    optional = draft_layers.dense_ffn(keys) | draft_layers.own_head(keys, rows)
    optional |= draft_layers.gains(keys, "layer_output_norm") | {"attn_sinks.weight": (keys.at(HEADS_KEY, layer),)}
    return DraftLayer(draft_layers.attending(keys, layer) | draft_layers.gains(keys, "ffn_norm"), optional)


CONVERTERS = for_classes(Converter("mimo2", keys, (tensors.stack_experts, name_sinks)), "MiMoV2Flash MiMoV2")
LOADING = Loading(window_cache=ALWAYS, uneven=(KV_HEADS_KEY,), draft_layer=draft_layer)
