"""Names that the declared class would not find become those that transformers saved the fixture with."""

import pytest
from safetensors import safe_open

import enginecheck
from tests.loader.formats.files import write
from tests.loader.formats.twins import quantised_llama
from tests.repair.support import MISNAMED, codes, misnamed
from tests.support import read_tensors


def names(folder):
    with safe_open(folder / "model.safetensors", "numpy") as file:
        return set(file.keys())


@pytest.mark.parametrize(("name", "old", "new"), MISNAMED)
def test_the_names_of_the_class_are_written(name, old, new, tmp_path):
    assert "fix.prefix" in codes(enginecheck.fix(misnamed(name, old, new, tmp_path / "source"), tmp_path / "out"))
    assert names(tmp_path / "out") == set(read_tensors(name))


def test_the_parts_of_a_scheme_are_renamed_too(tmp_path):
    config, tensors, _, _ = quantised_llama("fp8-tensor")
    tensors["model.layers.0.self_attn.k_scale"] = tensors["model.layers.0.self_attn.k_proj.activation_scale"]
    source = write(tmp_path / "source", {f"module.{name}": each for name, each in tensors.items()}, config)
    enginecheck.fix(source, tmp_path / "out")
    assert names(tmp_path / "out") == set(tensors)
