"""How `step35` is converted and loaded."""

from enginecheck.runtimes.llamacpp import draft_layers
from enginecheck.runtimes.llamacpp.converted_header import Header
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig, Unconvertible
from enginecheck.runtimes.llamacpp.converters import Converter, for_classes
from enginecheck.runtimes.llamacpp.loading import ALWAYS, HEADS_KEY, KV_HEADS_KEY, DraftLayer, Loading, Numbers


def keys(h: Header, c: ConverterConfig) -> None:
    """The converter reads the publisher's spelling of the config, and gets transformers'."""
    why = "it needs num_attention_groups, which transformers 5 drops as it loads this config"
    raise Unconvertible(c.path("num_attention_groups"), why)


def draft_layer(keys: Numbers, layer: int, rows: int) -> DraftLayer:
    """A draft layer has heads of its own, and a dense FFN."""
    norms = dict.fromkeys(("attn_q_norm.weight", "attn_k_norm.weight"), (keys.size("attention.key_length"),))
    gate = {"attn_gate.weight": (keys.at(HEADS_KEY, layer), keys.size("embedding_length"))}
    needed = draft_layers.attending(keys, layer) | draft_layers.gains(keys, "ffn_norm")
    return DraftLayer(needed, norms | gate | draft_layers.dense_ffn(keys) | draft_layers.own_head(keys, rows))


CONVERTERS = for_classes(Converter("step35", keys), "Step3p5", "Step3p7")
LOADING = Loading(window_cache=ALWAYS, uneven=(HEADS_KEY, KV_HEADS_KEY), draft_layer=draft_layer)
