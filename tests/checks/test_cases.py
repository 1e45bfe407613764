"""Configs and tensors as people bring them. Faults of the files themselves are in tests/loader."""

import json
import subprocess
import sys

import numpy as np
import pytest

from enginecheck import Format, MissingTensor, Program, Shape, UnreadTensor, check, load
from tests.support import (
    REMOVE,
    copy_gguf,
    copy_safetensors,
    fixture,
    read_config,
    read_tensors,
    recorded,
    relative_error,
)

TENSORS = read_tensors("llama")
ROPE = read_config("llama")["rope_parameters"]
Q, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"


def codes(findings):
    return [each.code for each in findings]


def same_model(source, name="llama", warnings=()):
    report = check(source)
    assert (report.refusals, codes(report.warnings)) == ((), list(warnings))
    with load(source) as engine:
        assert relative_error(engine.logits(recorded(name).ids), recorded(name).logits) < 1e-4
    return report


def only(source, **options):
    (refusal,) = check(source, **options).refusals
    return refusal


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": REMOVE, "rope_theta": ROPE["rope_theta"], "rope_scaling": None},
        {"rope_theta": 1e6},
        {"rope_theta": ROPE["rope_theta"], "rope_scaling": {"type": "default"}},
        {"unsloth_version": "1", "limit": float("inf")},
        {"sliding_window": None},
        {"sliding_window": 1 << 20},
        {"is_causal": True},
        {"auto_map": {"AutoModelForCausalLM": "org/repo--modeling_llama.LlamaForCausalLM"}},
        {"auto_map": {"AutoTokenizer": ["tokenization.Mine", None]}},
        {"architectures": REMOVE},
    ],
)
def test_harmless_keys(tmp_path, config):
    same_model(copy_safetensors("llama", tmp_path, config=config))


def test_notes_are_for_the_record(tmp_path):
    report = check(copy_safetensors("llama", tmp_path, config={"my_tool": 1}))
    notes = {each.code: each.message for each in report.notes}
    assert "my_tool" in notes["config.unread-keys"]
    assert "transformers 4" in notes["config.rope-theta"]


def test_a_window_that_is_switched_off(tmp_path):
    folder = copy_safetensors("qwen2", tmp_path, config={"sliding_window": 3, "max_window_layers": 0})
    same_model(folder, "qwen2")


def test_names_without_the_body(tmp_path):
    same_model(copy_safetensors("llama-tied", tmp_path, rename=lambda name: name.removeprefix("model.")), "llama-tied")


def test_old_buffers(tmp_path):
    buffers = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(4, "f4"),
        "model.causal_mask": np.ones((4, 4), bool),
    }
    assert "tensor.inert" in codes(same_model(copy_safetensors("llama", tmp_path, tensors=buffers)).notes)


def test_gguf_keys_of_other_towers(tmp_path):
    keys = {"llama.vision.block_count": 2, "llama.mm.tokens_per_image": 3, "general.mine": "x", "mine.key": 1}
    same_model(copy_gguf("llama", tmp_path, metadata=keys))


@pytest.mark.parametrize("deep", [False, True])
def test_a_stored_head_beside_the_tie_flag(tmp_path, deep):
    differing = copy_safetensors("llama", tmp_path / "a", config={"tie_word_embeddings": True})
    same_model(differing, warnings=["config.tied-head-differs"])
    assert "tie_word_embeddings" in check(differing, deep=deep).warnings[0].message
    table = read_tensors("llama-tied")["model.embed_tokens.weight"]
    equal = {"lm_head.weight": table, "model.embed_tokens.weight": table}
    assert check(copy_safetensors("llama-tied", tmp_path / "b", tensors=equal), deep=deep).warnings == ()


def test_a_tied_pair_stored_as_the_head(tmp_path):
    rename = {"model.embed_tokens.weight": "lm_head.weight"}
    same_model(copy_safetensors("llama-tied", tmp_path, rename=rename), "llama-tied")


def test_an_ignored_rope_key_warns(tmp_path):
    folder = copy_safetensors("llama-yarn", tmp_path, config={"rope_parameters.attn_factor": 0.8})
    (warning,) = same_model(folder, "llama-yarn", ["config.rope-key"]).warnings
    assert warning.key == "rope_parameters.attn_factor"
    for name in ("config.rope-key", "*.attn_factor"):
        report = check(folder, ignore=[name])
        assert (report.warnings, report.waived) == ((), (warning,))


def test_all_faults_come_in_one_report(tmp_path):
    up = "model.layers.1.mlp.up_proj.weight"
    tensors = {NORM: REMOVE, Q: TENSORS[Q][1:], up: TENSORS[up].astype("i4"), "extra": np.ones(2, "f4")}
    report = check(
        copy_safetensors("llama", tmp_path, tensors=tensors, config={"hidden_act": "relu"}), target="minimal"
    )
    faults = {
        MissingTensor(NORM),
        Shape(Q, TENSORS[Q].shape, TENSORS[Q][1:].shape),
        Format(up, "I32"),
        UnreadTensor("extra"),
    }
    assert {each for each in report.refusals if each.kind != "Ffn"} == faults
    assert codes(report.refusals).count("activation.relu") == 2
    assert (report.verdict, report.admitted) == ("refused", False)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["refusals"][-1]["kind"] == "Format"


def test_no_head(tmp_path):
    folder = copy_safetensors("llama", tmp_path, tensors={"lm_head.weight": REMOVE})
    assert only(folder) == MissingTensor("lm_head.weight")


def test_a_bias_that_is_not_switched_on_can_be_waived_and_a_unit_cannot(tmp_path):
    bias = Q.replace("weight", "bias")
    folder = copy_safetensors("llama", tmp_path, tensors={bias: np.ones(len(TENSORS[Q]), "f4")})
    assert only(folder) == UnreadTensor(bias)
    report = check(folder, ignore=["*.bias"])
    assert (report.admitted, report.waived) == (True, (UnreadTensor(bias),))
    assert not check(folder, ignore=["tensor.unread"]).admitted
    assert {each.kind for each in check(fixture("qwen2"), target="minimal", ignore="*").refusals} == {"Attention"}


@pytest.mark.parametrize(("declared", "kind"), [(40, MissingTensor), (1, UnreadTensor)])
def test_another_number_of_layers(tmp_path, declared, kind):
    sources = (
        copy_safetensors("llama", tmp_path, config={"num_hidden_layers": declared}),
        copy_gguf("llama", tmp_path / "gguf", metadata={"llama.block_count": declared}),
    )
    for source in sources:
        assert type(only(source)) is kind
        assert f"{declared} layers are declared and 2 found" in only(source).message


def test_a_wrong_width_is_one_cause(tmp_path):
    report = check(copy_safetensors("llama", tmp_path, config={"hidden_size": 64}))
    assert [(each.kind, each.detail) for each in report.refusals] == [("Shape", "and 20 more like it")]


@pytest.mark.parametrize(
    ("rename", "part"),
    [
        (lambda name: f"_orig_mod.{name}", "_orig_mod."),
        (lambda name: f"module.{name}", "module."),
        (lambda name: f"base_model.model.{name}", "base_model.model."),
        (lambda name: name.replace("model.", "model._orig_mod."), "_orig_mod."),
        (lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."), "_checkpoint_wrapped_module."),
    ],
)
def test_a_wrapper_in_the_names(tmp_path, rename, part):
    refusal = only(copy_safetensors("llama", tmp_path, rename=rename))
    assert (refusal.code, refusal.key) == ("program.wrapper-prefix", part)
    assert part in refusal.why


@pytest.mark.parametrize("spoil", [np.ravel, lambda x: x.ravel()[:0], lambda x: x if x.ndim < 2 else x.ravel()[:0]])
def test_weights_that_were_not_gathered(tmp_path, spoil):
    folder = copy_safetensors("llama", tmp_path, tensors={name: spoil(value) for name, value in TENSORS.items()})
    assert "not gathered" in only(folder).why


def test_an_adapter(tmp_path):
    lora = {f"base_model.model.{Q[:-7]}.lora_{side}.weight": np.ones((2, 2), "f4") for side in "AB"}
    folder = copy_safetensors("llama", tmp_path, tensors=dict.fromkeys(TENSORS, REMOVE) | lora)
    (folder / "config.json").unlink()
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "org/base"}')
    assert [word in only(folder).why for word in ("LoRA", "org/base", "merge")] == [True] * 3


def test_a_reward_model(tmp_path):
    tensors = {"lm_head.weight": REMOVE, "score.weight": np.ones((1, 32), "f4")}
    assert "classifier" in only(copy_safetensors("llama", tmp_path, tensors=tensors)).why
    config = {"architectures": ["LlamaForSequenceClassification"], "num_labels": 1}
    assert check(copy_safetensors("llama", tmp_path, tensors=tensors, config=config)).admitted


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, ["rope_scaling", "rope_parameters"]),
        ({"auto_map": {"AutoModelForCausalLM": "modeling.MagicForCausalLM"}}, ["MagicForCausalLM"]),
        ({"model_type": "novel"}, ["novel", "2 layers", "gated FFN", "nearest known family is llama"]),
        ({"model_type": ["llama"]}, ["not known"]),
        ({"model_type": REMOVE}, ["no model_type"]),
        ({"hidden_size": "32"}, ["hidden_size", "'32'"]),
        ({"num_hidden_layers": 10**9}, ["num_hidden_layers", "at most"]),
        ({"num_key_value_heads": 3}, ["num_key_value_heads", "divisor"]),
        ({"rms_norm_eps": float("nan")}, ["rms_norm_eps"]),
        ({"rope_parameters": {"rope_type": "yarn", "factor": -1}}, ["rope_parameters.factor"]),
        ({"rope_parameters": {"rope_type": "linear"}}, ["rope_parameters.factor", "missing"]),
    ],
)
def test_a_config_that_gives_no_program(tmp_path, config, words):
    refusal = only(copy_safetensors("llama", tmp_path, config=config))
    assert isinstance(refusal, Program)
    assert [word for word in words if word not in refusal.message] == []


@pytest.mark.parametrize(
    ("config", "kind", "key"),
    [
        ({"is_causal": False}, "Attention", "is_causal"),
        ({"sliding_window": 4}, "Attention", "sliding_window"),
        ({"hidden_act": "mish"}, "Ffn", "hidden_act"),
        ({"rope_parameters.rope_type": "spiral"}, "Attention", "rope_parameters.rope_type"),
    ],
)
def test_a_key_that_no_unit_follows(tmp_path, config, kind, key):
    assert {(each.kind, each.key) for each in check(copy_safetensors("llama", tmp_path, config=config)).refusals} == {
        (kind, key)
    }


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.novel", 2),
        ("prism.hadamard.version", 1),
        ("llama.attention.causal", False),
        ("llama.block_count", 2.0),
    ],
)
def test_a_gguf_key_is_named(tmp_path, key, value):
    path = copy_gguf("llama", tmp_path, metadata={key: value})
    assert {each.key for each in check(path).refusals} == {key}
    assert check(path, ignore=[key]).admitted == key.endswith("novel")


def test_gguf_files_that_are_no_model(tmp_path):
    none = dict.fromkeys(read_tensors("llama", "gguf"), REMOVE)
    assert "vocabulary-only" in only(copy_gguf("llama", tmp_path, tensors=none)).why
    assert "mmproj" in only(copy_gguf("llama", tmp_path, metadata={"general.architecture": "clip"})).why
    assert "'novel' is not known" in only(copy_gguf("llama", tmp_path, metadata={"general.architecture": "novel"})).why


def test_no_config(tmp_path):
    folder = copy_safetensors("llama", tmp_path)
    (folder / "config.json").rename(tmp_path / "kept.txt")
    assert [word in only(folder).message for word in ("--config", "2 layers", "llama")] == [True] * 3
    assert check(folder, config=tmp_path / "kept.txt").admitted
    assert check(folder, config=read_config("llama")).admitted


def test_the_config_alone():
    path = fixture("gemma2").with_name("config.json")
    alone, whole = check(path, "minimal", config_only=True), check(path, "minimal")
    assert alone.refusals == whole.refusals
    assert "head.softcap" in codes(alone.refusals)
    assert (alone.model.parameters, alone.memory.weights) == (whole.model.parameters, whole.memory.weights)
    assert "tensors" in alone.unchecked[0]


def test_a_context_beyond_the_model():
    assert codes(check(fixture("llama"), context=10**6).warnings) == ["config.long-context"]
    assert codes(check(fixture("gpt2"), context=10**6).refusals) == ["limit.positions"]
    with pytest.raises(ValueError, match="context"):
        check(fixture("llama"), context=0)


def test_a_plain_check_imports_nothing_heavy():
    paths = [str(fixture("llama-chat", spelling)) for spelling in ("safetensors", "gguf")]
    code = f"import sys, enginecheck; [enginecheck.check(path) for path in {paths}]; print(*sys.modules)"
    loaded = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "enginecheck.lowering" in loaded
    assert loaded & {"numpy", "gguf", "huggingface_hub", "tokenizers", "jinja2", "rich"} == set()


@pytest.mark.parametrize("key", ["rope_parameters.beta_fast", "rope_parameters.beta_slow"])
def test_a_yarn_beta_too_small_to_divide_by(key, tmp_path):
    (refusal,) = check(copy_safetensors("llama-yarn", tmp_path, config={key: 1e-320})).refusals
    assert (refusal.kind, refusal.key) == ("Program", key)


def test_infinite_rope_sections(tmp_path):
    key = "qwen35.rope.dimension_sections"
    (refusal,) = check(copy_gguf("qwen3_5_text", tmp_path, metadata={key: [float("inf"), 1.0, 1.0, 0.0]})).refusals
    assert (refusal.kind, refusal.key) == ("Program", key)
