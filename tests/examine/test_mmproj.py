"""Projectors that llama.cpp's converter wrote, beside models that they do and do not belong to."""

import shutil

import numpy as np
import pytest

import enginecheck
from enginecheck.examine.mmproj import mmproj_refusals
from enginecheck.loader import open_checkpoint
from tests.engine.vision.support import TOWERS
from tests.support import REMOVE, GgufFile, fixture

MODELS = {"idefics3": "llama", "gemma3": "gemma3_text", "gemma4-clipped": "gemma4"}
MODELS |= {"llama4": "llama4_text", "qwen3_5": "qwen3_5"}


def projector(name):
    return TOWERS / "mmproj" / f"{name}.gguf"


def beside(folder, model, name, file="mmproj-F16.gguf", own="model.gguf", **edits):
    shutil.copy(fixture(model, "gguf"), folder / own)
    GgufFile(projector(name)).write(folder / file, **edits)
    return folder / own


def codes(report):
    return [each.code for each in report.refusals]


@pytest.mark.parametrize("name", MODELS)
def test_a_projector_that_fits(name, tmp_path):
    for source in (beside(tmp_path, MODELS[name], name), tmp_path):
        report = enginecheck.check(source, deep=True)
        assert report.admitted and report.unchecked_parts == ("vision tower",)
        assert "mmproj-F16.gguf fits the model" in report.unchecked[-1]
        assert "file.ignored" not in [each.code for each in report.notes]


@pytest.mark.parametrize(
    ("name", "architecture", "stacked"),
    [("qwen2_vl", "qwen2vl", 0), ("qwen2_5_vl", "qwen2vl", 0), ("qwen3_vl", "qwen3vl", 2)],
)
def test_projectors_of_architectures_that_are_not_traced(name, architecture, stacked):
    model = open_checkpoint(fixture("llama", "gguf"))
    model.config = {"general.architecture": architecture, f"{architecture}.embedding_length": 32}
    model.config[f"{architecture}.n_deepstack_layers"] = stacked
    assert mmproj_refusals(model, open_checkpoint(projector(name)), name) == []


@pytest.mark.parametrize(
    ("model", "name", "tensors", "words"),
    [
        ("llama", "idefics3", {"mm.model.fc.weight": np.ones((48, 64), np.float32)}, "rows have 48 values"),
        ("llama", "gemma3", {}, "projector type is gemma3"),
        ("qwen3_5", "qwen3_vl", {}, "2 DeepStack layers, and the model takes 0"),
    ],
)
def test_another_models_projector(model, name, tensors, words, tmp_path):
    source = beside(tmp_path, model, name, tensors=tensors)
    (refusal,) = enginecheck.check(source).refusals
    assert (refusal.code, refusal.cause) == ("mmproj.mismatch", "checkpoint") and words in refusal.message
    assert enginecheck.check(source, text_only=True).admitted
    assert "mmproj.mismatch" in codes(enginecheck.check(source, "llama.cpp"))
    assert "mmproj.mismatch" not in codes(enginecheck.check(source, "minimal"))
    assert "mmproj.mismatch" in codes(enginecheck.check(source, "minimal", mmproj=tmp_path / "mmproj-F16.gguf"))


def test_pixtral_needs_the_embedding_of_its_line_break(tmp_path):
    """This release's converter drops it with the language model's tensors, and its mtmd requires it."""
    (refusal,) = enginecheck.check(beside(tmp_path, "ministral3", "mistral3")).refusals
    assert refusal.message == "mmproj-F16.gguf lacks v.token_embd.img_break"
    row = {"v.token_embd.img_break": np.ones(32, np.float32)}
    assert enginecheck.check(beside(tmp_path, "ministral3", "mistral3", tensors=row)).admitted


@pytest.mark.parametrize(
    "tensor", ["v.blk.2.attn_q.bias", "v.blk.0.ffn_up.weight", "v.post_ln.weight", "mm.model.fc.weight"]
)
def test_a_projector_that_lacks_a_tensor(tensor, tmp_path):
    (refusal,) = enginecheck.check(beside(tmp_path, "llama", "idefics3", tensors={tensor: REMOVE})).refusals
    assert refusal.code == "mmproj.damaged" and tensor in refusal.message


def test_a_projector_that_is_cut_short_or_holds_nan(tmp_path):
    source = beside(tmp_path, "llama", "idefics3", tensors={"v.post_ln.weight": np.full(16, np.nan, np.float32)})
    assert codes(enginecheck.check(source)) == [] and codes(enginecheck.check(source, deep=True)) == ["tensor.values"]
    (tmp_path / "mmproj-F16.gguf").write_bytes(projector("idefics3").read_bytes()[:-100])
    assert codes(enginecheck.check(source)) == ["mmproj.damaged"]


def test_an_unknown_kind_passes_only_if_nobody_asked(tmp_path):
    source = beside(tmp_path, "llama", "idefics3", metadata={"clip.projector_type": "resampler"})
    assert "'resampler', which is not known" in enginecheck.check(source).unchecked[-1]
    assert codes(enginecheck.check(source, mmproj=tmp_path / "mmproj-F16.gguf")) == ["mmproj.unknown"]


def test_among_several_models_a_projector_goes_by_its_name(tmp_path):
    gemma = beside(tmp_path, "gemma3_text", "gemma3", "mmproj-gemma-3-4b-it-f16.gguf", "gemma-3-4b-it-Q4_K_M.gguf")
    llama = beside(tmp_path, "llama", "qwen3_5", "mmproj-BF16.gguf", "Llama-3.2-1B.Q8_0.gguf")
    assert "gemma-3-4b-it-f16.gguf fits" in enginecheck.check(gemma).unchecked[-1]
    assert enginecheck.check(llama).admitted and not enginecheck.check(llama).unchecked_parts
