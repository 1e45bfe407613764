"""Fixtures respelled as their publishers store them give the logits that transformers recorded."""

import json

import numpy as np
import pytest

import enginecheck
from tests.support import (
    REMOVE,
    GgufFile,
    copy_safetensors,
    fixture,
    read_config,
    read_tensors,
    recorded,
    relative_error,
)

OLD_CONFIGS = {
    "gemma": {"hidden_act": "gelu", "hidden_activation": "gelu_pytorch_tanh", "rope_scaling": None},
    "gemma3_text": {
        "rope_parameters": REMOVE,
        "layer_types": REMOVE,
        "sliding_window_pattern": 6,
        "rope_theta": 1000000,
        "rope_local_base_freq": 10000,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "gemma4": {
        "text_config.per_layer_config": REMOVE,
        "text_config.global_head_dim": 16,
        "text_config.num_global_key_value_heads": 1,
        "text_config.use_bidirectional_attention": "vision",
    },
    "olmo3": {"rope_parameters": REMOVE, "rope_theta": 500000, "rope_scaling": None},
    "phi3-longrope": {
        "rope_parameters": REMOVE,
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "su", "short_factor": [1.0, 1.25, 1.5, 2.0], "long_factor": [1.5, 2.0, 3.0, 4.5]},
    },
}


def assert_computes(folder, name):
    report, want = enginecheck.check(folder), recorded(name)
    assert not report.refusals and not report.warnings
    with enginecheck.load(folder, backend="numpy") as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < 1e-4


@pytest.mark.parametrize("name", OLD_CONFIGS)
def test_an_older_config(name, tmp_path):
    assert_computes(copy_safetensors(name, tmp_path, config=OLD_CONFIGS[name]), name)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_text_keys_at_the_top_level(name, tmp_path):
    folder, config = copy_safetensors(name, tmp_path), read_config(name)
    flat = config.pop("text_config") | config
    del flat["rope_parameters"]
    flat |= {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    (folder / "config.json").write_text(json.dumps(flat))
    assert_computes(folder, name)


def test_layers_that_borrow_keys_may_still_store_projections(tmp_path):
    own = {name: each for name, each in read_tensors("gemma4_text").items() if ".layers.1.self_attn." in name}
    unused = {name.replace(".1.", ".3."): np.ones_like(own[name]) for name in own if ".k_" in name or ".v_" in name}
    assert len(unused) == 3
    assert_computes(copy_safetensors("gemma4_text", tmp_path, tensors=unused), "gemma4_text")


@pytest.mark.parametrize("lost", [[], [0], [1], [3], [0, 2], [1, 3]])
def test_gemma4_values_are_absent_from_all_global_layers_or_lost(lost, tmp_path):
    source = GgufFile(fixture("gemma4_text", "gguf"))
    own = [f"blk.{i}.attn_{name}.weight" for i in (0, 1) for name in ("k", "v", "k_norm")]
    tensors = {name.replace(".0.", ".2.").replace(".1.", ".3."): source.tensors[name] for name in own}
    whole = source.write(tmp_path / "whole.gguf", metadata={"gemma4.attention.shared_kv_layers": 0}, tensors=tensors)
    names = [f"blk.{i}.attn_v.weight" for i in lost]
    report = enginecheck.check(GgufFile(whole).write(tmp_path / "model.gguf", tensors=dict.fromkeys(names, REMOVE)))
    assert [each.tensor for each in report.refusals] == ([] if lost == [1, 3] else names)


@pytest.mark.parametrize(
    ("edit", "key"),
    [
        ({"per_layer_config.1.sliding_window": 3}, "per_layer_config.1"),
        ({"per_layer_config.9": {"head_dim": 16}}, "per_layer_config"),
        ({"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ({"vocab_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
    ],
)
def test_gemma4_layers_that_cannot_be_built(edit, key, tmp_path):
    report = enginecheck.check(copy_safetensors("gemma4_text", tmp_path, config=edit))
    assert [each.key for each in report.refusals] == [key]
