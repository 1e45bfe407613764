"""GLM-5: DeepSeek-V3.2, in which a layer may take the keys that an earlier layer's indexer picked."""

from dataclasses import replace
from functools import partial

from enginecheck.families.blocks.layers import layer_type
from enginecheck.families.builder import Builder
from enginecheck.families.known import deepseek_v3, deepseek_v32
from enginecheck.program import TracedTensor

_NEWER_CONTEXT = 1 << 20  # by which llama.cpp recognises GLM-5.2, if a file does not list its indexers


def _stored_indexer(m: Builder) -> bool:
    c = m.config
    if not c.given("indexer_types"):
        return m.limit < _NEWER_CONTEXT or m.layer < 2 or (m.layer % 4 == 2 and m.layer < 78)
    if isinstance(c.get("indexer_types"), int):
        return bool(c.count("indexer_types"))
    kinds = c.items("indexer_types", m.depth)
    if not all(isinstance(kind, int) for kind in kinds):
        raise c.invalid("indexer_types", f"a list of {m.depth} flags")
    return bool(kinds[m.layer])


def has_indexer(m: Builder) -> bool:
    c = m.config
    if m.gguf:
        return _stored_indexer(m)
    if c.get("indexer_types") is not None:
        return layer_type(m, "full", ("full", "shared"), "indexer_types") == "full"
    pattern = c.get("index_topk_pattern")
    if pattern is None:
        return max(m.layer - c.count("index_skip_topk_offset") + 1, 0) % max(c.count("index_topk_freq"), 1) == 0
    if not isinstance(pattern, str | list) or len(pattern) < m.depth:
        raise c.invalid("index_topk_pattern", f"F or S for each of {m.depth} layers")
    return pattern[m.layer] not in ("S", "shared")


def mixer(m: Builder, x: TracedTensor) -> TracedTensor:
    key_norm = replace(deepseek_v32.KEY_NORM, eps=0.0) if m.gguf else deepseek_v32.KEY_NORM  # llama.cpp sets none
    return deepseek_v32.mixer(m, x, has_indexer(m), adjacent=True, key_norm=key_norm)


FAMILY = replace(
    deepseek_v32.FAMILY,
    forward=partial(deepseek_v3.forward, mixer=mixer, ffn=partial(deepseek_v32.ffn, usual="sigmoid")),
    defaults={**deepseek_v32.FAMILY.defaults, "vocab_size": 154880, "hidden_size": 6144, "intermediate_size": 12288}
    | {"num_hidden_layers": 78, "num_attention_heads": 64, "num_key_value_heads": 64, "rms_norm_eps": 1e-5}
    | {"max_position_embeddings": 202752, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "v_head_dim": 256}
    | {"n_group": 1, "topk_group": 1, "index_n_heads": 32}
    | {"indexer_types": None, "index_topk_pattern": None, "index_topk_freq": 1, "index_skip_topk_offset": 2},
    gguf=replace(
        deepseek_v32.GGUF,
        keys={**deepseek_v32.GGUF.keys, "indexer_types": "attention.indexer.types", "rope_log_multiplier": None},
        inert=(*deepseek_v32.GGUF.inert, "rope.scaling.yarn_log_multiplier"),
    ),
)
