"""A family that only transformers knows."""

import sys

import pytest

import enginecheck
from enginecheck.families import FAMILIES

pytestmark = pytest.mark.oracle

SIZES = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 8, "num_key_value_heads": 4}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import transformers

    assert "diffllama" not in FAMILIES
    config = transformers.AutoConfig.for_model("diffllama", **SIZES, vocab_size=600, num_hidden_layers=2)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder := tmp_path_factory.mktemp("new"))
    return folder


def test_it_is_probed_against_transformers(source):
    report = enginecheck.probe(source, "transformers", reference_python=sys.executable)
    assert report.admitted and report.evidence.reference.startswith("transformers 5")


def test_other_tensor_names_are_not_judged(source, tmp_path):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {"model.gate.weight": tensors["model.norm.weight"]}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").symlink_to(source / "config.json")
    (refusal,) = enginecheck.probe(tmp_path, "unused", runner="false", reference_python=sys.executable).refusals
    assert (refusal.code, refusal.cause) == ("probe.reference", "unknown") and "model.gate.weight" in refusal.message
