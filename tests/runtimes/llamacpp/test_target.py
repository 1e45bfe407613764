"""The target as a user meets it."""

import json
import subprocess
import sys

import pytest

import enginecheck
from tests import support
from tests.runtimes.llamacpp import conversions
from tests.support import REMOVE, copy_gguf, copy_safetensors, fixture

TARGET = "llama.cpp"


def codes(found):
    return [each.code for each in found]


@pytest.mark.parametrize("case", conversions.CASES)
def test_a_drift_is_caught_before_and_after_conversion(case, tmp_path):
    name, edit = conversions.CASES[case]
    source, (key,) = copy_safetensors(name, tmp_path, config=edit), edit
    converted = conversions.FOLDER / f"{case}.gguf"
    assert enginecheck.check(source).admitted
    assert enginecheck.check(converted, TARGET).admitted
    for config_only in (False, True):
        (refusal,) = enginecheck.check(source, TARGET, config_only=config_only).refusals
        assert (refusal.code, refusal.key) == ("llamacpp.drift", key)
        assert refusal.remedy
    (difference,) = enginecheck.diff(source, converted).differences
    assert key in difference.keys


def test_an_absent_key_is_said_to_be_absent(tmp_path):
    source = copy_safetensors("deepseek_v3", tmp_path, config={"scoring_func": REMOVE})
    assert "config.json has no scoring_func" in enginecheck.check(source, TARGET).refusals[0].message


def test_a_window_that_the_context_never_reaches_is_no_drift():
    assert enginecheck.check(fixture("mistral"), TARGET, context=7).admitted
    assert not enginecheck.check(fixture("mistral"), TARGET, context=8).admitted


@pytest.mark.parametrize("name", support.fixture_names("gguf"))
def test_every_converted_fixture_loads(name):
    assert enginecheck.check(fixture(name, "gguf"), TARGET).refusals == ()


@pytest.mark.parametrize(
    ("name", "edit", "code", "words"),
    [
        ("llama", {"architectures": ["XverseForCausalLM"]}, "llamacpp.unverified", "takes XverseForCausalLM, but"),
        ("opt", {}, "llamacpp.unsupported", "does not know OPTForCausalLM"),
        ("llama", {"architectures": REMOVE}, "llamacpp.unsupported", "names no class"),
        ("gemma", {"architectures": ["LlamaForCausalLM"]}, "llamacpp.converter", "stores them in another way"),
        ("qwen3", {"n_group": "many"}, "llamacpp.converter", "cannot store 'many'"),
        ("qwen3", {"no_rope_layers": 3}, "llamacpp.converter", "no_rope_layers"),
    ],
)
def test_what_cannot_be_converted_or_verified(name, edit, code, words, tmp_path):
    refusals = enginecheck.check(copy_safetensors(name, tmp_path, config=edit), TARGET).refusals
    (refusal,) = (each for each in refusals if each.code.startswith("llamacpp."))
    assert refusal.code == code
    assert words in refusal.message


@pytest.mark.parametrize(("name", "code"), [("xverse", "llamacpp.unverified"), ("other", "llamacpp.unsupported")])
def test_an_architecture_without_a_family(name, code, tmp_path):
    file = copy_gguf("llama", tmp_path, metadata={"general.architecture": name})
    assert codes(enginecheck.check(file, TARGET).refusals) == [code]


def test_a_doubled_prefix_that_only_transformers_loads(tmp_path):
    source = copy_safetensors("llama", tmp_path, rename=lambda name: f"model.{name}")
    assert enginecheck.check(source).admitted
    assert codes(enginecheck.check(source, TARGET).refusals) == ["llamacpp.converter"]


def test_a_file_that_the_converter_would_not_find(tmp_path):
    file = (copy_safetensors("llama", tmp_path) / "model.safetensors").rename(tmp_path / "weights.safetensors")
    assert [each.key for each in enginecheck.check(file, TARGET).refusals] == ["weights.safetensors"]


def test_a_target_that_extends_it_keeps_its_checks(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "llama.cpp"\n[limits]\nlayers = 1')
    assert codes(enginecheck.check(fixture("mistral"), tmp_path / "mine.toml").refusals) == [
        "llamacpp.drift",
        "limit.layers",
    ]


def test_a_missing_tokenizer_is_only_a_warning():
    report = enginecheck.check(fixture("llama"), TARGET)
    assert report.admitted
    assert codes(report.warnings) == ["llamacpp.no-tokenizer"]


def test_a_stop_token_that_conversion_drops(tmp_path):
    assert enginecheck.check(fixture("llama-chat"), TARGET).warnings == ()
    source = copy_safetensors("llama-chat", tmp_path)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 40]}))
    report = enginecheck.check(source, TARGET)
    assert report.admitted
    assert [(each.code, each.message[-5:]) for each in report.warnings] == [("llamacpp.stop-token", "at 40")]


def test_a_template_that_conversion_drops(tmp_path):
    source = copy_safetensors("llama-chat", tmp_path)
    (source / "tokenizer_config.json").unlink()
    assert "llamacpp.chat-template" in codes(enginecheck.check(source, TARGET).warnings)


def test_other_targets_do_not_import_it():
    program = (
        "import sys, enginecheck; enginecheck.check(sys.argv[1]); print([m for m in sys.modules if 'llamacpp' in m])"
    )
    assert subprocess.check_output([sys.executable, "-c", program, fixture("llama")], text=True).strip() == "[]"


def test_an_architecture_does_not_read_the_keys_of_one_built_on_it(tmp_path):
    file = support.copy_gguf("qwen3_5_text", tmp_path, metadata={"qwen35.decision.head_count": 2})
    assert enginecheck.check(file, TARGET).refusals == ()
