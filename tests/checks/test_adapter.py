"""A LoRA adapter against its base. tests/repair/test_live.py holds the same reading to peft."""

import numpy as np
import pytest

from enginecheck import CheckpointError
from enginecheck.checks.adapter import adapter_findings
from enginecheck.checks.verdict import examine
from enginecheck.cli import invoke
from tests.repair.support import lora
from tests.support import fixture

Q = "model.layers.1.self_attn.q_proj"
GROWN = np.ones((80, 32), np.float32)


def refused(folder, base="llama", spelling="safetensors"):
    return [each.code for each in adapter_findings(examine(fixture(base, spelling)), folder).refusals]


@pytest.mark.parametrize(
    ("config", "tensors", "want"),
    [
        ({}, {}, []),
        ({"use_rslora": True, "lora_dropout": 0.1, "loftq_config": {}, "later_option": None}, {}, []),
        ({"r": 4, "rank_pattern": {"q_proj": 2, "mlp.down_proj": 2}}, {}, []),
        ({"target_modules": r".*\.(q|down)_proj"}, {}, []),
        ({"modules_to_save": ["norm"]}, {"model.norm.weight": np.ones(32, np.float32)}, []),
        ({"rank_pattern": {r"1\.self_attn.q_proj": 4}}, {}, ["adapter.shape"] * 2),
        ({}, {f"{Q}.lora_A.weight": np.ones((2, 48), np.float32)}, ["adapter.shape"]),
        ({}, {f"{Q}.lora_A.weight": np.ones((2, 32), np.int8)}, ["adapter.format", "adapter.missing"]),
        ({}, {f"{Q}.lora_B.weight": None}, ["adapter.missing"]),
        ({}, {f"{Q}.lora_A.weight": None, f"{Q}.lora_B.weight": None}, ["adapter.missing"]),
        ({}, {"model.layers.9.self_attn.q_proj.lora_A.weight": GROWN}, ["adapter.unread"]),
        ({"target_modules": ["q_proj"]}, {}, ["adapter.unread"]),
        ({"layers_to_transform": 0}, {}, ["adapter.unread"] * 2),
        ({"use_dora": True}, {}, ["adapter.missing"] * 2),
        ({}, {f"{Q}.lora_magnitude_vector": np.ones(32, np.float32)}, ["adapter.unread"]),
        ({}, {"model.embed_tokens.weight": GROWN, "lm_head.weight": GROWN}, ["adapter.resized"]),
        ({}, {"model.embed_tokens.weight": GROWN}, ["adapter.resized", "adapter.missing"]),
        ({"peft_type": "IA3"}, {}, ["adapter.variant"]),
        ({"init_lora_weights": "pissa"}, {}, ["adapter.variant"]),
        ({"alora_invocation_tokens": [5]}, {}, ["adapter.variant"]),
        ({"r": "two"}, {}, ["adapter.config"]),
        ({"target_modules": "("}, {}, ["adapter.config"]),
    ],
)
def test_faults(config, tensors, want, tmp_path):
    lora(tmp_path / "lora", config=config, tensors=tensors)
    assert refused(tmp_path / "lora") == want


def test_another_base(tmp_path):
    lora(tmp_path / "lora")
    assert "adapter.unread" in refused(tmp_path / "lora", "phi3")
    assert refused(tmp_path / "lora", "llama", "gguf") == ["adapter.container"]


def test_the_flag(tmp_path, capfd):
    lora(tmp_path / "lora")
    assert [invoke([str(fixture(name)), "--adapter", str(tmp_path / "lora")]) for name in ("llama", "phi3")] == [0, 1]
    assert "q_proj.lora_A" in capfd.readouterr().out


def test_a_model_is_no_adapter():
    with pytest.raises(CheckpointError, match=r"adapter_config\.json"):
        refused(fixture("llama").parent)
