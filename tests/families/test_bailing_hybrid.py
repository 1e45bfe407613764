"""Ling 3's names as published, which differ from those that transformers saves."""

import enginecheck
from tests.support import copy_safetensors, read_tensors, recorded, relative_error


def test_the_linear_layers_output_may_be_o_proj(tmp_path):
    saved = "model.layers.0.attention.dense.weight"
    assert saved in read_tensors("bailing_hybrid")
    folder = copy_safetensors("bailing_hybrid", tmp_path, rename={saved: saved.replace("dense", "o_proj")})
    want = recorded("bailing_hybrid")
    with enginecheck.load(folder, "numpy") as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < 3e-4
