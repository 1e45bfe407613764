"""The Keys account: what is left of a config after the family has read it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from enginecheck.families import spelling
from enginecheck.families.builder import Builder
from enginecheck.families.classes import classifier
from enginecheck.families.config import Config
from enginecheck.families.registry import architecture
from enginecheck.program import Graph
from enginecheck.program.task import GENERATE
from enginecheck.refusals import Attention, Findings, Program
from enginecheck.refusals.words import listed

INERT = re.compile(
    r"_.*|.*(dropout|pdrop|_token_id|_token_ids|_token_index|_loss_coef|_implementation)|output_.*|initializer_range"
    r"|model_type|architectures|auto_map|transformers_version|dtype|torch_dtype|use_cache|return_dict|pretraining_tp"
    r"|id2label|label2id|problem_type|chunk_size_feed_forward|is_encoder_decoder|(vision|audio)_config"
    r"|(quantization|compression)(_config)?"
)
"""Keys that any config may have and that do not change the logits, or that another account covers."""

_OTHER_TOWERS = ("vision.", "audio.", "mm.")
_GGUF_NAMESPACES = ("general.", "tokenizer.", "quantize.", "split.", "imatrix.", "xielu.")


def stray_keys(config: Config, inert: Collection[str]) -> list[str]:
    """Those that the family neither has nor knows to be inert."""
    stray = [key for key in config.values if key not in config.read and not config.knows(key)]
    return [config.prefix + key for key in stray if key not in inert and not INERT.fullmatch(key)]


def unread_keys(config: Config, inert: Collection[str], findings: Findings) -> None:
    """The reference does not read them either, so they are only noted."""
    if stray := stray_keys(config, inert):
        findings.note("config.unread-keys", f"transformers does not read {listed(stray, 8)}")


def unread_rope_keys(m: Builder) -> None:
    """Other engines may act on what transformers passes over in a rope block."""
    for block in m.blocks:
        for key, value in block.values.items():
            if key not in block.read and value is not None:
                message = f"transformers ignores {block.prefix}{key[:80]}, and other engines may apply it"
                m.findings.warn("config.rope-key", message, block.prefix + key)


def cache_keys(m: Builder, graph: Graph) -> None:
    """transformers builds its cache from these keys in every family, also where the family's masks ignore them."""
    c = m.config
    stray = {key: c.get(key) for key in _CACHE_KEYS if c.given(key) and not c.knows(key)}
    for key in ("per_layer_config", "kv_sharing_modes"):
        if stray.get(key):
            why = f"{c.path(key)} sets layers apart, which this family is not known to support"
            m.findings.refuse(Program(why, code="program.stray-key", key=c.path(key)))
    if c.knows("layer_types"):
        return
    masks = {m.tracer.layers.get(node): node.attrs["mask"] for node in graph if "mask" in node.attrs}
    kinds = stray.get("layer_types")
    if kinds is not None and not (isinstance(kinds, list) and len(kinds) == m.depth):
        m.findings.refuse(
            Program(
                str(c.invalid("layer_types", f"a list of {m.depth}")),
                code="program.stray-key",
                key=c.path("layer_types"),
            )
        )
        return
    for layer, mask in masks.items():
        kind = kinds[layer] if kinds and layer is not None else None
        trimming = [key for each, key in _TRIMS.items() if kind in (None, each) and stray.get(key) is not None]
        if trimming:
            kept = stray[key := trimming[0]]
            if isinstance(kept, int) and kept >= min(m.context, mask.window or m.context):
                continue
            what = f"a cache trimmed to {str(kept)[:20]} tokens, under a mask that is not"
        elif kind in (None, "full_attention", "attention") or (kind == "sliding_attention" and mask.window):
            continue
        else:
            key, what = "layer_types", f"a cache for {str(kind)[:40]}, which this family does not have"
        refusal = Attention(layer, what, code="attention.trimmed-cache", key=c.path(key))
        if type(stray[key]) is int and stray[key] > 0:
            m.findings.refuse(refusal.with_placeholders(N=stray[key]))
        else:
            m.findings.refuse(replace(refusal, advice="Remove `KEY` from the config."))


_TRIMS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_CACHE_KEYS = ("layer_types", *_TRIMS.values(), "per_layer_config", "kv_sharing_modes")


def generation_keys(config: Config, findings: Findings) -> None:
    """Keys that the forward pass ignores, and that `generate` or its cache acts on in every family."""
    for key, what in _GENERATION_KEYS.items():
        value = config.values.get(key)
        if not config.knows(key) and value not in _HARMLESS.get(key, (None,)):
            findings.refuse(Program(f"{config.path(key)} {what}", code="program.stray-key", key=config.path(key)))


_GENERATION_KEYS = {
    "is_encoder_decoder": "makes generate() look for an encoder, and build its cache from the decoder_* keys",
    "number_of_conv_states": "changes the states that transformers' cache keeps",
    **dict.fromkeys(
        ("text_config", "decoder", "generator", "text_encoder"),
        "is taken for the text model's config when transformers builds its cache",
    ),
}
_HARMLESS = {"is_encoder_decoder": (None, False), "number_of_conv_states": (None, 1)}


def other_config(config: Mapping[str, Any], findings: Findings) -> None:
    """transformers reads a `config.<version>.json` in place of config.json, if this key lists one up to its own."""
    files = config.get("configuration_files")
    for name in files if isinstance(files, list | dict) else ():
        if re.fullmatch(r"config\..+\.json", str(name)):
            why = f"configuration_files lists {name[:80]}, which transformers may read in place of this config"
            findings.refuse(Program(why, code="program.stray-key", key="configuration_files"))


def other_aliases(config: Config, aliases: Mapping[str, str], findings: Findings) -> None:
    """An `attribute_map` in a config takes the place of the class's, and so may give any key another's value."""
    given = config.values.get("attribute_map", aliases)
    pairs = {frozenset(map(str, pair)) for pair in given.items()} if isinstance(given, Mapping) else None
    if pairs != set(map(frozenset, aliases.items())):
        key = f"{config.prefix}attribute_map"
        why = f"{key} changes which keys transformers reads"
        findings.refuse(Program(why, code="program.stray-key", key=key))


def gguf_keys(m: Builder, metadata: Mapping[str, Any]) -> None:
    """llama.cpp has a great many keys that change a model, so that one which the family does not know refuses."""
    c = m.config
    inert = {*spelling.INERT, *(m.gguf.inert if m.gguf else ())}
    inert |= spelling.SOMETIMES_READ.difference(architecture(c.prefix[:-1]).reads)
    pooling = c.values.get("pooling_type")
    if pooling == spelling.RANK and m.task == GENERATE:
        m.findings.refuse(classifier("it pools to rank", f"{c.prefix}pooling_type"))
        inert |= {"pooling_type", "classifier.output_labels"}
    elif type(pooling) is int and 0 <= pooling < spelling.RANK:
        inert.add("pooling_type")
    for key in ("num_experts", "num_experts_per_tok", "n_group", "topk_group"):
        if c.given(key) and c.values[spelling.KEYS[key] or key] == 0:
            c.count(key)
    for key in c.values:
        if key not in c.read and key not in inert and not key.startswith(_OTHER_TOWERS):
            why = f"the key {c.prefix}{key[:120]} is not known, and may change the model"
            m.findings.refuse(Program(why, code="program.unknown-key", key=c.prefix + key))
    others = [key for key in metadata if not key.startswith((c.prefix, *_GGUF_NAMESPACES))]
    if rotated := [key for key in others if key.startswith("prism.hadamard.")]:
        why = f"weights stored under a Hadamard rotation ({listed(rotated, 3)})"
        m.findings.refuse(Program(why, code="program.rotated-weights", key=rotated[0]))
    if stray := [key for key in others if key not in rotated]:
        m.findings.note("config.unread-keys", f"llama.cpp does not read {listed(stray, 8)} for this architecture")
