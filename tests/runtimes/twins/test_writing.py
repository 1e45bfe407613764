"""What a twin keeps of its source."""

import json

import pytest
from safetensors import safe_open

from benchmarks.probe import CONFIGS
from enginecheck.examine.headers import examine
from enginecheck.examine.options import Options
from enginecheck.runtimes.twins import NoTwin, shrink_config, write_twin
from tests import support
from tests.loader.formats.twins import gguf_twins, safetensors_twins


def types(folder):
    with safe_open(folder / "model.safetensors", "np") as file:
        return {name: file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118 (it is no dict)


@pytest.mark.parametrize("scheme", ["fp8-block", "fbgemm", "compressed-int4", "gptq", "awq"])
def test_a_quantised_twin_has_the_sources_tensors_and_scheme(tmp_path, scheme):
    source = examine(safetensors_twins(scheme, tmp_path)[0])
    twin = write_twin(source, tmp_path / "small")
    assert types(twin.path) == types(tmp_path / "quantised")
    assert twin.examined.checkpoint.config["quantization_config"] == source.checkpoint.config["quantization_config"]
    assert not twin.examined.findings.refusals


@pytest.mark.parametrize("format", ["Q4_K", "IQ2_XS"])
def test_a_ggufs_twin_has_its_types(tmp_path, format):
    source = examine(gguf_twins(format, tmp_path)[0])
    twin = write_twin(source, tmp_path / "small").examined
    theirs, ours = ({name: info.format for name, info in each.checkpoint.tensors.items()} for each in (source, twin))
    assert ours == theirs


def test_a_scheme_that_cannot_be_written_is_waived_only_by_name(tmp_path):
    config = support.read_config("llama") | {"quantization": {"group_size": 32, "bits": 4}, "intermediate_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(NoTwin) as caught:
        write_twin(examine(tmp_path, Options(config_only=True, ignore=["twin.*"])), tmp_path / "none")
    assert (caught.value.refusal.code, caught.value.refusal.cause) == ("twin.quantisation", "unknown")
    twin = write_twin(examine(tmp_path, Options(config_only=True, ignore=["twin.quantisation"])), tmp_path / "floats")
    assert "quantization" not in twin.examined.checkpoint.config and set(types(twin.path).values()) == {"BF16"}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_a_large_model_keeps_its_spelling_depth_and_head_size(config):
    twin = shrink_config(config | {"auto_map": {"AutoConfig": "a.B"}}).config
    assert set(twin) - {"pad_token_id"} == set(config) - {"pad_token_id"}
    assert (twin["num_hidden_layers"], twin["hidden_size"] / twin["num_attention_heads"]) == (80, 128)
    assert twin["hidden_size"] <= 512 and twin["num_key_value_heads"] < twin["num_attention_heads"]


def test_gpt_neox_stays_four_times_as_wide_inside():
    pythia = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "rotary_pct": 0.25}
    twin = shrink_config(pythia).config
    assert (twin["hidden_size"], twin["intermediate_size"]) == (256, 1024)


def test_ollamas_spelling_has_no_twin(tmp_path):
    with pytest.raises(NoTwin, match="Ollama's own spelling"):
        write_twin(examine(support.fixture("llama").parents[2] / "ollama" / "gptoss.gguf"), tmp_path)
