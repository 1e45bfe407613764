"""`verify`, with logits recorded from transformers standing for someone's own engine."""

import json

import numpy as np
import pytest

from enginecheck import Refused, TextError, verify
from enginecheck.checks.judging import judge
from enginecheck.compare.metrics import divergence
from tests import support
from tests.support import REMOVE, copy_safetensors, fixture, read_tensors, recorded


def test_the_figures():
    want, got = np.log([[0.5, 0.5], [0.9, 0.1]]), np.log([[0.25, 0.75], [0.9, 0.1]])
    found = divergence(want, got)
    assert found.kl == pytest.approx((0.5 * np.log(2) + 0.5 * np.log(2 / 3)) / 2)
    assert (found.top1, found.relative_error) == (0.5, pytest.approx(np.linalg.norm(got - want) / np.linalg.norm(want)))
    assert divergence(want, want + 3).kl == pytest.approx(0, abs=1e-12)
    assert divergence(want, got * np.nan).kl == np.inf


@pytest.mark.parametrize("backend", support.BACKENDS)
@pytest.mark.parametrize("name", ["llama-chat", "gemma4_text", "deepseek_v3", "qwen3_5_moe_text", "gpt2"])
def test_the_engine_agrees_with_the_interpreter(name, backend):
    found = verify(fixture(name), backend=backend, tokens=40)
    assert (found.passed, found.top1, found.first_divergent, found.tested) == (True, 1, None, f"the {backend} engine")
    assert 0 < max(each.error for each in found.units) < 1e-4
    assert [each.code for each in found.notes] == ([] if name == "llama-chat" else ["verify.random-ids"])


def test_the_first_unit_that_diverges(tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    folder = copy_safetensors("llama", tmp_path, tensors={name: read_tensors("llama")[name] * 2})
    found = verify(folder, against=fixture("llama", "gguf"), max_kl=1e-4)
    assert (found.passed, found.first_divergent.layer) == (False, 1)
    assert "FFN" in found.first_divergent.unit
    assert verify(folder, against=fixture("llama", "gguf")).passed


def test_a_lost_window_shows_in_the_first_attention():
    found = verify(fixture("mistral", "gguf"), against=fixture("mistral"))
    assert (found.first_divergent.layer, "attention" in found.first_divergent.unit, found.kl > 0.01) == (0, True, True)


def test_a_file_of_logits(tmp_path):
    want = recorded("gemma2")
    np.savez(tmp_path / "all.npz", input_ids=[want.ids], logits=want.logits[None])
    (tmp_path / "last.json").write_text(json.dumps({"ids": want.ids, "logits": want.logits[-1].tolist()}))
    np.savez(tmp_path / "uncapped.npz", ids=want.ids, logits=3 * np.arctanh(want.logits / 3))
    np.savez(tmp_path / "nan.npz", ids=want.ids, logits=want.logits * np.nan)
    found = {path.stem: verify(fixture("gemma2"), logits=path, max_kl=1e-4) for path in tmp_path.iterdir()}
    assert {name: each.passed for name, each in found.items()} == {
        "all": True,
        "last": True,
        "uncapped": False,
        "nan": False,
    }
    assert (found["all"].positions, found["last"].positions, found["uncapped"].top1) == (28, 1, 1)
    assert json.loads(json.dumps(found["nan"].to_dict(), allow_nan=False))["kl"] is None


@pytest.mark.oracle
def test_layers_from_transformers(tmp_path):
    import torch
    from transformers import AutoModelForCausalLM

    model, ids, layers = (
        AutoModelForCausalLM.from_pretrained(fixture("llama").parent, dtype=torch.float32),
        recorded("llama").ids,
        [],
    )
    for layer in model.model.layers:
        layer.register_forward_hook(lambda module, inputs, output: layers.append(output.detach().numpy()))
    logits = model(torch.tensor([ids])).logits.detach().numpy()
    np.savez(tmp_path / "dump.npz", ids=ids, logits=logits, layers=[layers[0], layers[1] * 1.2])
    found = verify(fixture("llama"), logits=tmp_path / "dump.npz")
    assert (found.units[0].error < 1e-5, found.first_divergent.layer) == (True, 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"ids": [1]}, "must hold"),
        ({"ids": [1.5], "logits": [[0] * 72]}, "whole numbers"),
        ({"ids": [72], "logits": [[0] * 72]}, "from 0 to 71"),
        ({"ids": [1], "logits": [[0] * 72] * 2}, "a row for each"),
        ({"ids": [1], "logits": [[0] * 70]}, "70 columns"),
        ({"ids": [1], "logits": [[0] * 72], "layers": [[0]]}, r"must be \[2, 1, 32\]"),
        ({"ids": np.array([{}]), "logits": [[0] * 72]}, "allow_pickle"),
    ],
)
def test_a_bad_file_of_logits(tmp_path, content, words):
    np.savez(tmp_path / "dump.npz", **content)
    with pytest.raises(ValueError, match=words):
        verify(fixture("llama"), logits=tmp_path / "dump.npz")


def test_what_cannot_be_run(tmp_path):
    with pytest.raises(ValueError, match=r"neither an \.npz file nor JSON"):
        verify(fixture("llama"), logits=fixture("llama"))
    with pytest.raises(TextError, match="no usable tokenizer"):
        verify(fixture("llama"), text="Hello")
    with pytest.raises(Refused, match=r"model\.norm\.weight"):
        verify(fixture("llama"), against=copy_safetensors("llama", tmp_path, tensors={"model.norm.weight": REMOVE}))
    bidirectional = copy_safetensors("llama", tmp_path, config={"is_causal": False})
    with pytest.raises(Refused, match="not causal"):
        verify(bidirectional)
    assert verify(bidirectional, against=fixture("llama")).first_divergent.layer == 0


def test_the_report_is_built_once(monkeypatch):
    built = []
    monkeypatch.setattr("enginecheck.checks.verifying.judge", lambda *given: built.append(given) or judge(*given))
    assert verify(fixture("llama"), tokens=4).passed
    assert len(built) == 1
