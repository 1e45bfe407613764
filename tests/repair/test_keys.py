"""Keys that a target needs are added, with the values that the fixtures' own configs and transformers' code have."""

import pytest

import enginecheck
from tests.repair.support import config_of, logits
from tests.support import REMOVE, copy_safetensors, read_config, recorded, relative_error


@pytest.mark.parametrize(
    ("name", "changes", "added"),
    [
        ("deepseek_v3", {"scoring_func": REMOVE}, {"scoring_func": "sigmoid"}),
        ("deepseek_v3", {"scoring_func": None, "architectures": REMOVE}, {"scoring_func": "sigmoid"}),
        ("gpt2", {}, {"n_ctx": read_config("gpt2")["n_positions"]}),
        ("cohere2", {}, {"rotary_pct": 1.0}),
        *((name, {"architectures": REMOVE}, {}) for name in ("llama", "gemma3_text", "qwen3_5_moe", "phi3")),
    ],
)
def test_an_absent_key_is_stated(name, changes, added, tmp_path):
    source = copy_safetensors(name, tmp_path / "source", config=changes)
    assert not enginecheck.check(source, "llama.cpp").admitted
    assert enginecheck.fix(source, tmp_path / "out", "llama.cpp").exact
    wanted = added | {"architectures": read_config(name)["architectures"]}
    assert wanted.items() <= config_of(tmp_path / "out").items()
    assert enginecheck.check(tmp_path / "out", "llama.cpp").admitted
    assert relative_error(logits(tmp_path / "out", recorded(name).ids), recorded(name).logits) < 3e-4


def test_no_key_is_added_that_the_target_does_without(tmp_path):
    source = copy_safetensors("deepseek_v3", tmp_path / "source", config={"scoring_func": REMOVE})
    enginecheck.fix(source, tmp_path / "out")
    assert "scoring_func" not in config_of(tmp_path / "out")


def test_a_key_that_says_otherwise_is_not_overruled(tmp_path):
    source = copy_safetensors("deepseek_v3", tmp_path / "source", config={"scoring_func": "softmax"})
    with pytest.raises(enginecheck.NotFixed, match="scoring"):
        enginecheck.fix(source, tmp_path / "out", "llama.cpp")
