"""A memory limit that cannot be checked never passes."""

import json
from dataclasses import replace

import pytest

import enginecheck
from enginecheck.examine.sizing import Sizing
from tests.support import MODELS

BUILTIN = enginecheck.load_target("builtin")


@pytest.mark.parametrize(
    "options", [{"memory": "1TiB"}, {"target": replace(BUILTIN, limits={"memory": 1 << 40})}], ids=["flag", "target"]
)
def test_a_limit_without_an_estimate_refuses(options, monkeypatch):
    monkeypatch.setattr(Sizing, "tensors", None)
    assert [each.code for each in enginecheck.check(MODELS / "llama", **options).refusals] == ["limit.memory-unknown"]
    report = enginecheck.check(MODELS / "llama")
    assert (report.admitted, "memory" in report.unchecked) == (True, True)


def test_a_quantised_config_is_not_admitted_into_too_little_memory():
    config = json.loads((MODELS / "llama" / "config.json").read_text())
    config |= {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "head_dim": 128}
    config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    report = enginecheck.check(MODELS / "llama", config=config, config_only=True, memory="1GiB")
    assert [each.code.removesuffix("-unknown") for each in report.refusals] == ["limit.memory"]
