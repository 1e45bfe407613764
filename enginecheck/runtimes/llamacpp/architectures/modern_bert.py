"""How `modern-bert` is converted."""

from functools import partial

from enginecheck.families.blocks.layers import FULL, SLIDING
from enginecheck.refusals import Program
from enginecheck.runtimes.llamacpp.architectures import bert
from enginecheck.runtimes.llamacpp.converted_header import LAYER_EPS, VOCABULARY, Header
from enginecheck.runtimes.llamacpp.converted_pooling import ENCODER_TASKS
from enginecheck.runtimes.llamacpp.converter_config import ConverterConfig
from enginecheck.runtimes.llamacpp.converters import Converter
from enginecheck.runtimes.runtime import ReadError


def keys(h: Header, c: ConverterConfig) -> None:
    """The keys that its converter writes. It stores `norm_eps` under a key that llama.cpp does not read here."""
    blocks = c.given.get("rope_parameters") or {}
    c.rope, c.local_rope = (
        {"rope_theta": c.get(theta), **(blocks.get(kind) or {}), **(c.given.get("rope_scaling") or {})}
        for kind, theta in ((FULL, "global_rope_theta"), (SLIDING, "local_rope_theta"))
    )
    bert.encoder_keys(h, c)
    if c.get(*LAYER_EPS[2].split()) is None:
        why = "the GGUF would not load: the converter takes the epsilon from layer_norm_eps, which config.json lacks"
        advice = "Set `KEY` to the value of `norm_eps` in config.json."
        raise ReadError(Program(why, code="llamacpp.unloadable", key=c.last, advice=advice))
    reach = c.get("sliding_window")
    h.put("attention.sliding_window", "u32", c.need("local_attention") if reach is None else 2 * reach)
    if "global_attn_every_n_layers" in c.given:
        h.copy(("attention.sliding_window_pattern", "u32", "global_attn_every_n_layers"))
    h.put("rope.scaling.type", "str", "none")
    h.copy(VOCABULARY, ("hidden_activation", "str", "hidden_activation"))


_RENAME = partial(bert.rename, prefix="model.")
_CONVERTER = Converter("modern-bert", keys, bare=True, tasks=ENCODER_TASKS, rename=_RENAME, tokenizer_type="BPE")
CONVERTERS = {f"ModernBert{head}": _CONVERTER for head in ("Model", "ForMaskedLM", "ForSequenceClassification")}
