"""`fix -t` for a measured engine that reads only the older names, and the remedies that offer it."""

import json

import pytest

import enginecheck
from tests.support import REMOVE, copy_safetensors

TARGET = """
schema = 2
name = "older"
extends = "builtin"
runtime = "mlx"

[measured]
engine = "mlx"
version = "1"

[families.llama]
reads = ["rope_theta", "rope_scaling=llama3"]
ignores = ["rope_parameters"]

[families.gemma2]
reads = ["rope_theta"]
fails = { "hidden_activation=gelu_pytorch_tanh" = "KeyError" }

[families.mixtral]
reads = ["rope_theta"]
fails = { num_experts = "KeyError: num_local_experts" }
"""
WAIVED = {"ignore": ["target.unmeasured"]}


@pytest.fixture
def target(tmp_path):
    (tmp_path / "older.toml").write_text(TARGET)
    return tmp_path / "older.toml"


@pytest.mark.parametrize(
    ("name", "config", "key", "value"),
    [
        ("llama", {"rope_parameters.rope_theta": 500.0}, "rope_theta", 500.0),
        ("llama-llama3", {}, "rope_scaling", "llama3"),
        ("mixtral", {"num_local_experts": REMOVE, "num_experts": 4}, "num_local_experts", 4),
    ],
)
def test_the_remedy_s_command_mends_the_config(tmp_path, target, name, config, key, value):
    source = copy_safetensors(name, tmp_path / "source", config=config)
    (refusal,) = enginecheck.check(source, target, **WAIVED).refusals
    assert f"`enginecheck fix {source} -t {target} -o fixed`" in refusal.remedy
    enginecheck.fix(source, tmp_path / "out", target, **WAIVED)
    written = json.loads((tmp_path / "out/config.json").read_text())[key]
    assert (written["rope_type"] if key == "rope_scaling" else written) == value
    assert enginecheck.check(tmp_path / "out", target, **WAIVED).admitted
    assert (tmp_path / "out/model.safetensors").samefile(source / "model.safetensors")


def test_what_no_key_mends_is_not_offered_fix(tmp_path, target):
    (refusal,) = enginecheck.check(copy_safetensors("gemma2", tmp_path / "source"), target, **WAIVED).refusals
    assert "enginecheck fix" not in refusal.remedy
