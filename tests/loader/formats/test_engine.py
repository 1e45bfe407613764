"""A model in each format is admitted, and computes what its float twin does."""

import pytest

import enginecheck
from enginecheck.loader.formats.types import FLOATS, GGML_BLOCKS
from tests.loader.formats.files import write
from tests.loader.formats.twins import SCHEMES, gguf_twins, quantised_llama, safetensors_twins
from tests.support import TOLERANCE, read_config, read_tensors, relative_error

IDS = [1, 17, 5, 60, 33, 8, 41]


def assert_same_logits(quantised, twin):
    assert enginecheck.check(quantised).refusals == ()
    with enginecheck.load(quantised, backend="numpy") as engine, enginecheck.load(twin, backend="numpy") as other:
        assert relative_error(engine.logits(IDS), other.logits(IDS)) < TOLERANCE


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_safetensors_scheme(scheme, tmp_path):
    assert_same_logits(*safetensors_twins(scheme, tmp_path))


@pytest.mark.parametrize("format", [*FLOATS, *GGML_BLOCKS])
def test_a_ggml_type(format, tmp_path):
    assert_same_logits(*gguf_twins(format, tmp_path))


def test_a_refused_scheme_has_no_knock_on_faults(tmp_path):
    config, tensors, _, _ = quantised_llama("gptq")
    config["quantization_config"]["checkpoint_format"] = "marlin"
    (refusal,) = enginecheck.check(write(tmp_path, tensors, config)).refusals
    assert (refusal.kind, refusal.format) == ("Format", "GPTQ marlin")


def test_fp8_with_latent_attention_and_experts(tmp_path):
    """As DeepSeek publishes it, with blocks that the matrices do not fill."""
    block, quantize = SCHEMES["fp8-block"]
    config, tensors, twin = read_config("deepseek_v3"), {}, {}
    for name, values in read_tensors("deepseek_v3").items():
        if "_proj" in name and values.ndim == 2:
            parts, values = quantize(values)
            tensors |= {name.removesuffix("weight") + piece: part for piece, part in parts.items()}
        twin[name] = values.astype("float32")
    quantised = write(tmp_path / "quantised", twin | tensors, config | {"quantization_config": block})
    assert_same_logits(quantised, write(tmp_path / "twin", twin, config))


@pytest.mark.parametrize("scheme", ["awq", "fp8-block", "compressed-int4"])
def test_a_waived_key_leaves_the_model_as_it_is(scheme, tmp_path):
    config, tensors, twin_config, twin = quantised_llama(scheme)
    config["quantization_config"]["calibrated_on"] = "notes"
    source, twin = write(tmp_path / "source", tensors, config), write(tmp_path / "twin", twin, twin_config)
    (refusal,) = enginecheck.check(source).refusals
    assert (refusal.code, refusal.key) == ("quant.unknown-key", "quantization_config.calibrated_on")
    enginecheck.fix(source, tmp_path / "fixed", ignore=[refusal.key])
    for each in (source, tmp_path / "fixed"):
        with enginecheck.load(each, "numpy", ignore=[refusal.key]) as engine, enginecheck.load(twin, "numpy") as other:
            assert relative_error(engine.logits(IDS), other.logits(IDS)) < TOLERANCE
