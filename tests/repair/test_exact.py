"""Exact rewrites, held to the logits that transformers recorded for the source."""

import shutil

import gguf
import numpy as np
import pytest

import enginecheck
from enginecheck.refusals.catalogue import catalogue
from enginecheck.repair.layouts import EXACT
from tests.loader.formats.twins import safetensors_twins
from tests.repair.support import codes, config_of, contents, logits, lora, without
from tests.support import REMOVE, copy_gguf, copy_safetensors, fixture, read_tensors, recorded, relative_error

SCALES = ("embedding.scale", "block.scale", "head.scale", "attention.scale")


def mended(source, tmp_path, target, **options):
    """Fix a source that the target refuses, each time with a remedy that says so."""
    refusals = enginecheck.check(source, target).refusals
    assert refusals
    assert [each.code for each in refusals if "`enginecheck fix" not in each.remedy] == []
    output = tmp_path / ("out.gguf" if str(source).endswith(".gguf") else "out")
    result = enginecheck.fix(source, output, target, **options)
    assert result.written
    assert enginecheck.check(output, target).admitted
    return output, result


@pytest.mark.parametrize(
    ("name", "spelling", "target", "family"),
    [
        ("phi3", "safetensors", "minimal", "llama"),
        ("phi3", "gguf", "minimal", "llama"),
        ("phi3-longrope", "safetensors", "minimal", "glm"),
        ("phi3-window", "safetensors", without("attention.fused-qkv"), "mistral"),
        ("granite", "safetensors", "minimal", "llama"),
        ("granite", "gguf", "minimal", "llama"),
        ("gemma", "safetensors", without("embedding.scale"), "llama"),
        ("helium", "safetensors", without("rope.adjacent"), "llama"),
        ("llama-yarn", "safetensors", without("rope.halves"), "glm"),
        ("granitemoe", "safetensors", without(*SCALES), "granitemoe"),
        ("minicpm3", "safetensors", without(*SCALES), "minicpm3"),
        ("gemma3", "safetensors", without("attention.scale"), "gemma3"),
        ("falcon_h1", "safetensors", without("attention.scale"), "falcon_h1"),
        ("llama-yarn", "safetensors", without(formats=["F32"]), "llama"),
    ],
)
def test_the_output_computes_what_the_source_does(name, spelling, target, family, tmp_path):
    output, result = mended(fixture(name, spelling), tmp_path, target)
    want = recorded(name)
    assert (result.exact, result.report.model.family) == (True, family)
    assert relative_error(logits(output, want.ids), want.logits) < 1e-4


@pytest.mark.parametrize(("name", "tied"), [("granite", False), ("phi3", True)])
def test_a_head_is_untied_only_where_needed(name, tied, tmp_path):
    changes = {"config": {"tie_word_embeddings": True}, "tensors": {"lm_head.weight": REMOVE}}
    source = copy_safetensors(name, tmp_path / "source", **changes)
    output, result = mended(source, tmp_path, "minimal")
    assert (config_of(output)["tie_word_embeddings"], "fix.untie" in codes(result)) == (tied, not tied)
    assert relative_error(logits(output, range(20)), logits(source, range(20))) < 1e-5


def test_only_what_would_round_is_widened(tmp_path):
    halves = {"embedding_multiplier": 4.0, "residual_multiplier": 0.5, "logits_scaling": 8.0}
    source = copy_safetensors("granite", tmp_path / "source", config=halves | {"attention_multiplier": 8**-0.5 / 4})
    _, result = mended(source, tmp_path, "minimal")
    assert (list(result.report.model.formats), result.output_bytes) == (["BF16"], result.source_bytes)


@pytest.mark.parametrize(
    ("name", "spelling"), [("qwen2", "safetensors"), ("llama-bias", "safetensors"), ("qwen2", "gguf")]
)
def test_biases_go_only_if_all_are_zero(name, spelling, tmp_path):
    copy = copy_gguf if spelling == "gguf" else copy_safetensors
    zeros = {key: np.zeros_like(each) for key, each in read_tensors(name, spelling).items() if key.endswith(".bias")}
    source = copy(name, tmp_path / "source", tensors=zeros)
    output, result = mended(source, tmp_path, "minimal")
    assert "fix.zero-bias" in codes(result)
    assert relative_error(logits(output, range(20)), logits(source, range(20))) < 1e-5

    zeros[max(zeros)][-1] = 1e-3
    with pytest.raises(enginecheck.NotFixed) as refused:
        enginecheck.fix(copy(name, tmp_path / "other", tensors=zeros), tmp_path / "none", "minimal")
    assert all(each.code.endswith(".bias") for each in refused.value.refusals)


@pytest.mark.parametrize("name", ["mistral", "qwen2-window", "phi3-window", "gemma2", "gemma3"])
def test_a_window_beyond_the_context_is_dropped(name, tmp_path):
    output, result = mended(
        fixture(name), tmp_path, without("attention.sliding-window", "attention.chunked"), context=5
    )
    want = recorded(name)
    assert result.report.model.context == 5
    assert relative_error(logits(output, want.ids[:5]), want.logits[:5]) < 1e-4


@pytest.mark.parametrize("name", ["llama-yarn", "llama-longrope", "llama-llama3", "phi3-longrope", "gpt2", "opt"])
def test_a_new_limit_moves_neither_rope_nor_positions(name, tmp_path):
    assert enginecheck.fix(fixture(name), tmp_path / "out", context=28).report.model.context == 28
    want = recorded(name)
    assert relative_error(logits(tmp_path / "out", want.ids), want.logits) < 1e-4


@pytest.mark.parametrize(("context", "told"), [(None, True), (12, False)])
def test_a_family_that_keeps_its_cache_at_longropes_threshold_is_named(context, told):
    result = enginecheck.fix(fixture("phi3-longrope"), None, "minimal", context=context, dry_run=True)
    assert any("passes 16 tokens keeps its cache" in each.message for each in result.rewrites) == told


def test_a_window_within_the_context_stays_refused(tmp_path):
    with pytest.raises(enginecheck.Refused) as refused:
        enginecheck.fix(fixture("phi3-window"), tmp_path / "out", "minimal", context=20)
    assert {each.code for each in refused.value.refusals} == {"attention.sliding-window"}
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"tensors": {"model.layers.0.extra.weight": np.ones(3, np.float32)}}, "tensor.unread"),
        ({"tensors": {"model.norm.weight": REMOVE}}, "tensor.missing"),
        ({"config": {"auto_map": {"AutoModelForCausalLM": "own.Other"}}}, "program.custom-code"),
        ({"config": {"hidden_act": "mish"}}, "ffn.unknown"),
    ],
)
def test_a_rewrite_hides_no_fault(changes, code, tmp_path):
    with pytest.raises(enginecheck.NotFixed) as refused:
        enginecheck.fix(copy_safetensors("granite", tmp_path / "source", **changes), tmp_path / "out", "minimal")
    assert {each.code for each in refused.value.refusals} == {code}
    assert not (tmp_path / "out").exists()


def test_a_prefix_goes_and_the_tokenizer_comes_along(tmp_path):
    source = copy_safetensors("llama-chat", tmp_path / "source", rename=lambda name: f"_orig_mod.{name}")
    before = contents(source)
    output, result = mended(source, tmp_path, "builtin")
    assert codes(result) == {"fix.prefix", "fix.rope"}
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (output / name).read_bytes() == before[name]
    assert contents(source) == before
    want = recorded("llama-chat")
    assert relative_error(logits(output, want.ids), want.logits) < 1e-4


@pytest.mark.parametrize("dropped", [("rope_parameters",), ("rope_scaling", "rope_theta", "rope_local_base_freq")])
@pytest.mark.parametrize("name", ["llama-yarn", "llama-llama3", "phi3-longrope", "gemma3_text", "gpt_neox"])
def test_either_spelling_of_rope_suffices(name, dropped, tmp_path):
    enginecheck.fix(fixture(name), tmp_path / "out")
    config = {key: value for key, value in config_of(tmp_path / "out").items() if key not in dropped}
    want = recorded(name)
    with enginecheck.load(tmp_path / "out", "numpy", config=config) as engine:
        assert relative_error(engine.logits(want.ids), want.logits) < 1e-4


@pytest.mark.parametrize("wider", ["Q8_0", "F32"])
def test_widening_keeps_every_value(wider, tmp_path):
    output, _ = mended(fixture("llama-q4_0", "gguf"), tmp_path, without(formats={wider, "F32"}))
    want, found = read_tensors("llama-q4_0", "gguf"), gguf.GGUFReader(output).tensors
    assert {each.tensor_type.name for each in found} == {wider, "F32"}
    for each in found:
        assert np.array_equal(gguf.dequantize(each.data, each.tensor_type), want[each.name])


@pytest.mark.parametrize(("scheme", "format"), [("gptq", "GPTQ"), ("awq", "AWQ"), ("fp8-block", "FP8")])
def test_a_scheme_is_widened_only_for_a_target_that_lacks_it(scheme, format, tmp_path):
    source, twin = safetensors_twins(scheme, tmp_path)
    assert format in enginecheck.fix(source, tmp_path / "kept").report.model.formats
    output, _ = mended(source, tmp_path, "minimal")
    assert "quantization_config" not in config_of(output)
    for each in (output, tmp_path / "kept"):
        assert relative_error(logits(each, range(7)), logits(twin, range(7))) < 1e-4


@pytest.mark.parametrize(("config", "scale"), [({}, 3), ({"use_rslora": True}, 6 / 2**0.5)])
def test_an_adapter_is_merged_before_the_rest(config, scale, tmp_path):
    parts, base = lora(tmp_path / "lora", "phi3", ("qkv_proj",), config), read_tensors("phi3")
    sums = {
        f"{module}.weight": base[f"{module}.weight"] + np.float32(scale) * parts[f"{module}.lora_B.weight"] @ a
        for name, a in parts.items()
        if (module := name.removesuffix(".lora_A.weight")) != name
    }
    output, _ = mended(fixture("phi3"), tmp_path, "minimal", adapter=tmp_path / "lora")
    want = logits(copy_safetensors("phi3", tmp_path / "want", tensors=sums), range(20))
    assert relative_error(logits(output, range(20)), want) < 1e-5


def test_an_adapter_beside_the_weights_is_merged(tmp_path):
    source = copy_safetensors("llama", tmp_path / "source")
    lora(tmp_path / "lora")
    enginecheck.fix(source, tmp_path / "want", adapter=tmp_path / "lora")
    shutil.copytree(tmp_path / "lora", source, dirs_exist_ok=True)
    output, _ = mended(source, tmp_path, "builtin", adapter=source)
    assert contents(output) == contents(tmp_path / "want")


@pytest.mark.parametrize("name", ["llama", "hunyuan_v1_dense-alpha"])
def test_the_note_on_a_theta_goes(name, tmp_path):
    notes = [enginecheck.check(fixture(name)).notes, enginecheck.fix(fixture(name), tmp_path / "out").report.notes]
    assert ["config.rope-theta" in {each.code for each in found} for found in notes] == [True, False]


def test_the_remedies_name_fix_for_what_it_mends_and_nothing_else():
    by_option = {
        "--context N": {"attention.sliding-window", "attention.chunked", "attention.trimmed-cache", "limit.context"},
        "--approximate": {"attention.softcap", "head.softcap"}
        | {c for c in catalogue() if c.startswith("activation.") and c != "activation.xielu"},  # that has weights
        "--adapter": {
            "program.adapter",
            "adapter.resized",
            "adapter.own-template",
            "adapter.own-tokenizer",
            "file.adapter-beside",
            "ollama.adapter",
        },
        "": {*EXACT, "program.wrapper-prefix", "config.rope-theta", "llamacpp.ollama-tokenizer", "target.tokenizer"},
    }
    remedies = {code: entry.remedy for code, entry in catalogue().items() if "`enginecheck fix" in entry.remedy}
    keys = {"llamacpp.drift", "llamacpp.converter", "llamacpp.unsupported"}  # those in test_keys.py
    assert remedies.keys() - keys == set().union(*by_option.values())
    assert [code for option, found in by_option.items() for code in found if option not in remedies[code]] == []
