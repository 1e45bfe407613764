"""The shipped measured targets, against what the real engines did."""

import json

import pytest

from enginecheck import check
from enginecheck.runtimes.measuring.families import seeds
from fixtures.engines.held_out import judged
from tests.support import REMOVE, copy_safetensors, fixture, read_tensors

VERSIONS = {
    "vllm": "vLLM 0.32.0",
    "mlx": "mlx-lm 0.32.2",
    "transformers-4": "transformers 4.57.6",
    "ollama": "Ollama 0.24.0",
}
OLDER = {"rope_parameters": REMOVE, "rope_theta": 500.0, "head_dim": REMOVE}


@pytest.fixture
def llama(tmp_path):
    """A Llama that every engine computes."""

    def copy(config=None, tensors=None):
        narrow = {
            name: values[:, : values.shape[1] // 2] if "o_proj" in name else values[: len(values) // 2]
            for name, values in read_tensors("llama").items()
            if "self_attn" in name
        }
        return copy_safetensors("llama", tmp_path, config=OLDER | (config or {}), tensors=narrow | (tensors or {}))

    return copy


@pytest.mark.parametrize("target", VERSIONS)
def test_no_false_admit_and_nine_in_ten_good_ones_admitted(target, tmp_path):
    cases = list(judged(target, tmp_path))
    good = [name for name, outcome, _ in cases if outcome == "agrees"]
    admitted = {name for name, _, codes in cases if not codes}
    assert len(good) > 20 and admitted <= set(good)
    assert len(admitted) >= 0.9 * len(good)


@pytest.mark.parametrize("target", VERSIONS)
def test_the_report_names_the_version(target, llama):
    report = check(llama(), target)
    assert report.admitted
    assert any(VERSIONS[target] in each.message for each in report.notes if each.code == "target.measured")


@pytest.mark.parametrize("target", VERSIONS)
@pytest.mark.parametrize(
    ("config", "tensors", "code"),
    [
        ({}, {"model.layers.1.mlp.down_proj.weight": REMOVE}, "tensor.missing"),
        ({}, {"lm_head.weight": REMOVE}, "tensor.missing"),
        ({"intermediate_size": 32}, {}, "tensor.shape"),
        ({"num_hidden_layers": 1}, {}, "tensor.extra-layers"),
    ],
)
def test_a_tensor_fault_that_an_engine_swallows_stays_refused(target, llama, config, tensors, code):
    assert {each.code for each in check(llama(config, tensors), target).refusals} == {code}


@pytest.mark.parametrize("target", ["mlx", "transformers-4", "ollama"])
def test_a_theta_in_the_newer_spelling_is_lost(target, llama):
    source = llama({"rope_theta": REMOVE, "rope_parameters": {"rope_type": "default", "rope_theta": 1e5}})
    (refusal,) = check(source, target).refusals
    assert (refusal.code, refusal.key, refusal.cause) == ("target.drift", "rope_parameters", "target")
    assert check(source, "vllm").admitted


def test_what_was_not_measured_is_unknown_and_waived_only_by_its_code():
    (refusal,) = check(source := fixture("llama", "gguf"), "mlx", ignore=["*"]).refusals
    assert (refusal.code, refusal.cause) == ("target.unmeasured", "unknown")
    assert f"enginecheck probe {source} --engine mlx" in refusal.remedy
    assert check(source, "mlx", ignore=["target.unmeasured"]).admitted


def test_a_layout_or_format_that_was_not_run_is_unknown(llama, tmp_path):
    source = llama({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 8}})
    refusals = check(source / "config.json", "mlx", config_only=True).refusals
    assert [(each.key, each.cause) for each in refusals] == [("quantization_config", "unknown")]
    tensors = read_tensors("llama")
    bare = {name.removeprefix("model."): values for name, values in tensors.items()}
    edits = {"rope_parameters": REMOVE, "rope_theta": 500.0}
    source = copy_safetensors("llama", tmp_path / "bare", config=edits, tensors=dict.fromkeys(tensors, REMOVE) | bare)
    assert check(source).admitted
    assert [each.cause for each in check(source, "mlx").refusals] == ["unknown"]


def test_transformers_4_warns_of_the_tokenizer_settings_of_5(llama):
    source = llama()
    (source / "tokenizer_config.json").write_text(json.dumps({"extra_special_tokens": ["<a>"]}))
    assert [each.key for each in check(source, "transformers-4").warnings if each.code == "target.tokenizer"] == [
        "extra_special_tokens"
    ]


def test_a_list_of_layers_is_refused_only_where_it_contradicts_its_period(tmp_path):
    """mlx-lm goes by the period, and transformers by the list."""

    def codes(period):
        config = seeds()["qwen3_5"][0].config
        config = {**config, "text_config": {**config["text_config"], "full_attention_interval": period}}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return [each.code for each in check(tmp_path / "config.json", "mlx", config_only=True).refusals]

    assert (codes(4), set(codes(2))) == ([], {"target.unloadable"})
